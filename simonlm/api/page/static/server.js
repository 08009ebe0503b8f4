// Calls to the server. The API key lasts only as long as the tab.

const dialog = document.getElementById("key-dialog");
let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    dialog.returnValue = "";
    dialog.showModal();
    dialog.addEventListener("close", () => {
      const field = document.getElementById("key");
      if (dialog.returnValue) sessionStorage.setItem("simonlm.key", field.value.trim());
      field.value = "";
      asking = null;
      resolve(Boolean(dialog.returnValue));
    }, { once: true });
  });
  return asking;
}

async function call(path, { body, signal, quietly } = {}) {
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
    if (response.status === 401 && !quietly && await askForKey()) continue;
    const said = await response.json().catch(() => null);
    throw new Error(said?.error?.message ?? `The server answered ${response.status}.`);
  }
}

export async function models(quietly) {
  return (await (await call("v1/models?poll", { quietly })).json()).data;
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
