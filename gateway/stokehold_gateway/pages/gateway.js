// Calls a route, named relative to /fleet/, with the operator's key.

// The session is the key itself, in storage that only this origin and tab can read, and only this script sends.
// A cookie would also go with requests that other sites start, and to other ports of this host.
export const KEY = "stokehold-key";

export async function call(route, options) {
  const key = sessionStorage.getItem(KEY);
  const utf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text)); // a header holds bytes
  const headers = key ? { Authorization: `Bearer ${utf8(key)}` } : {};
  // Built from the origin, because fetch refuses an address that has a login in it.
  const response = await fetch(`${location.origin}${location.pathname}/${route}`, { headers, ...options });
  if (!response.headers.get("content-type")?.includes("json")) throw new Error(`HTTP ${response.status}`);
  return response.json();
}
