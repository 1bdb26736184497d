"""What the tests run in a second process. Tensors return as bytes, so that PyTorch shares no memory."""

from concurrent.futures import ThreadPoolExecutor

import torch

from milepost.weights import Parcel, Receiver
from tests.support.models import all_logits, load_decoder

TOKENS = [0, 17, 5, 200, 33]
_receiver = Receiver()
_model = None


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return str(tensor.dtype), tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def named_bits(weights):
    return [(name, bits(tensor)) for name, tensor in weights]


def model_bits(model):
    return named_bits([*model.named_weights().items(), ("logits", all_logits(model, TOKENS))])


def _receive(message):
    # A new thread has no CUDA context.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_receiver.receive, Parcel.model_validate_json(message)).result()


def restart():
    global _receiver
    _receiver = Receiver()


def receive(message):
    return named_bits(_receive(message))


def pointers(message):
    return [tensor.data_ptr() for _, tensor in _receive(message)]


def flip_a_bit(message, name):
    dict(_receive(message))[name].view(torch.uint8).view(-1)[0] ^= 1


def scramble_model(folder, device, dtype):
    global _model
    _model = load_decoder(folder, device, dtype)
    for weight in _model.named_weights().values():
        weight.normal_()


def update_model(message):
    _model.load_weights(_receive(message))


def read_model():
    return model_bits(_model)
