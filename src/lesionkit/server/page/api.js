// HTTP client for the server of this page. The server may have been restarted since, with other models or another token.

import { promptForToken } from "./auth.js";

const MAX_ATTEMPTS = 30;
let token = "";
let pendingSignIn = null; // shared by all requests that got a 401

export class RequestError extends Error {
  /** `status` is 0 if no response was received. */
  constructor(status, body) {
    super(body.detail ?? `The server responded with status ${status}. Try again.`);
    Object.assign(this, { status, body });
  }
}

export class ModelsChangedError extends Error {
  message = "The server no longer has the models that this page shows.";
}

async function fetchJson(path, options, bearerToken) {
  try {
    const headers = bearerToken ? { Authorization: `Bearer ${bearerToken}` } : {};
    const response = await fetch(path, { ...options, headers });
    return { response, body: await (response.ok ? response.json() : response.json().catch(() => ({}))) };
  } catch {
    throw new RequestError(0, { detail: "The request got no response. Check that the server is running and the file still exists." });
  }
}

async function signIn() {
  token = await promptForToken(async (candidate) => (await fetchJson("models", {}, candidate)).response.status !== 401);
  pendingSignIn = null;
}

/** Return the response body. Retry after a 503, and after a 401 once the user has entered a token. */
async function sendRequest(path, options = {}, remainingAttempts = MAX_ATTEMPTS) {
  const sentToken = token;
  const { response, body } = await fetchJson(path, options, sentToken);
  if (response.status === 401) {
    if (sentToken === token) await (pendingSignIn ??= signIn());
    return sendRequest(path, options, remainingAttempts);
  }
  if (response.status === 503 && remainingAttempts > 1) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * (Number(response.headers.get("Retry-After")) || 1)));
    return sendRequest(path, options, remainingAttempts - 1);
  }
  if (response.status === 409) throw new ModelsChangedError();
  if (!response.ok) throw new RequestError(response.status, body);
  return body;
}

/** The server checks the ids of `models` in the request that runs them, so the check cannot race with a restart. */
function uploadImage(route, image, models, signal, parameters = {}) {
  const query = new URLSearchParams([...models.map((model) => ["model_id", model.id]), ...Object.entries(parameters)]);
  const body = new FormData();
  body.append("files", image.file, image.name);
  return sendRequest(`${route}?${query}`, { method: "POST", body, signal });
}

export const hasToken = () => Boolean(token);
export const fetchCatalog = () => sendRequest("models");

/** Return a Map from the id of each of `models` to its prediction, without `mask`. `error` is set for an unreadable file. */
export async function fetchPredictions(image, models, signal) {
  const { predictions } = await uploadImage("predict", image, models, signal).catch((error) => {
    if (error.body?.predictions) return error.body;
    throw error;
  });
  const predictionsByModelId = new Map(predictions.map(({ mask, ...prediction }) => [prediction.model_id, prediction]));
  if (!models.every((model) => predictionsByModelId.has(model.id))) throw new ModelsChangedError();
  return predictionsByModelId;
}

export function fetchExplanation(image, models, signal, className = "") {
  return uploadImage("explain", image, models, signal, className ? { class_name: className } : {});
}
