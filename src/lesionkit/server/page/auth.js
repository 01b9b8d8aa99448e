// The form that prompts for the server's bearer token.

import { getElement } from "./dom.js";

/** Show the form until `verifyToken` resolves to true for the entered token, and resolve to that token. */
export function promptForToken(verifyToken) {
  const [form, input, errorElement] = ["sign-in", "token", "token-error"].map(getElement);
  const previousFocus = document.activeElement;
  const showError = (message) => Object.assign(errorElement, { textContent: message, hidden: !message });
  form.hidden = false;
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      const token = input.value.trim();
      try {
        if (!await verifyToken(token)) return showError("The token is invalid. Check it and try again.");
      } catch (error) {
        return showError(error.message);
      }
      showError("");
      form.reset();
      form.hidden = true;
      previousFocus?.focus();
      resolve(token);
    };
  });
}
