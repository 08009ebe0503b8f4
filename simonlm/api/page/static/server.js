// Calls to the server. The API key is in sessionStorage, so it lasts only as long as the tab.

const dialog = document.getElementById("key-dialog");
let keyPrompt = null;

function askForKey() {
  keyPrompt ??= new Promise((resolve) => {
    dialog.returnValue = "";
    dialog.showModal();
    dialog.addEventListener("close", () => {
      const field = document.getElementById("key");
      if (dialog.returnValue) sessionStorage.setItem("simonlm.key", field.value.trim());
      field.value = "";
      keyPrompt = null;
      resolve(Boolean(dialog.returnValue));
    }, { once: true });
  });
  return keyPrompt;
}

async function call(path, { body, signal, skipKeyPrompt } = {}) {
  for (;;) {
    const key = sessionStorage.getItem("simonlm.key");
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      body: body && JSON.stringify(body),
      signal,
    }).catch((error) => {
      throw signal?.aborted ? error : new Error("The server can't be reached; check that it is running.");
    });
    if (response.ok) return response;
    if (response.status === 401 && !skipKeyPrompt && await askForKey()) continue;
    const reply = await response.json().catch(() => null);
    throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
  }
}

export async function models(skipKeyPrompt) {
  return (await (await call("v1/models?poll", { skipKeyPrompt })).json()).data;
}

export async function toHtml(text) {
  return (await (await call("page/markdown", { body: { text } })).json()).html;
}

export async function* chunks(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection broke before the reply ended; try again.");
}
