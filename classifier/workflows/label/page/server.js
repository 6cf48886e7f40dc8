// Talks to the server.

export const token = new URLSearchParams(location.search).get("token") ?? "";
const TIMEOUT_MILLISECONDS = 30_000;

// The server has understood the request, and sending it again would not help.
export class Refused extends Error {}
export class Unreachable extends Error {}

export const get = (path, query = {}) => request(`${path}?${new URLSearchParams(query)}`, {});

export function post(path, body = {}, headers = {}) {
  const options = { method: "POST", body: JSON.stringify(body) };
  return request(path, options, { "Content-Type": "application/json", ...headers });
}

export const pictureUrl = (id, size) => `/images/${id}?${new URLSearchParams({ size, token })}`;

async function request(url, options, headers = {}) {
  let response, text;
  try {
    response = await fetch(url, {
      ...options,
      headers: { Authorization: `Bearer ${token}`, ...headers },
      signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS),
    });
    text = await response.text();
  } catch {
    throw new Unreachable("The labelling server is not answering. Run the same “classifier label” command again, and this page will carry on.");
  }
  if (response.ok) return JSON.parse(text);
  const isJson = response.headers.get("Content-Type") === "application/json";
  const reason = isJson ? JSON.parse(text).error : "Its terminal has the details.";
  if (response.status === 400) throw new Refused(reason);
  throw new Unreachable(`The labelling server cannot do this now: ${reason}`);
}
