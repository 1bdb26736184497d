"""An adapter on SGLang: which ones it can run, how it is given them, and whether it uses them."""
