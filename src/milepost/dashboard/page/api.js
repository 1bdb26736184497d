// Asks the server, with the token from the address that `milepost view` printed.

/** Moves it out of the address, so that a copied link or a screenshot does not give it away. */
export function keepToken() {
  const place = new URLSearchParams(location.hash.slice(1));
  if (!place.has("token")) return;
  localStorage.setItem("token", place.get("token"));
  place.delete("token");
  history.replaceState(null, "", `#${place}`);
}

async function ask(route, query) {
  const pairs = Object.entries(query).flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const reply = await fetch(`api/${route}?${new URLSearchParams(pairs)}`, { headers }).catch(() => {
    throw new Error("The dashboard's server does not answer. Is `milepost view` still running?");
  });
  if (reply.status === 401)
    throw new Error("Open the whole address that `milepost view` printed, with its token.");
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

export async function get(route, query = {}) {
  return (await ask(route, query)).json();
}

/** A loaded image element. Its `src` alone could not send the token. */
export async function picture(route, query, description) {
  const address = URL.createObjectURL(await (await ask(route, query)).blob());
  const image = Object.assign(new Image(), { src: address, alt: description });
  await image.decode().finally(() => URL.revokeObjectURL(address));
  return image;
}
