// Names, messages and answers reach the page only as text, never as markup.

const element = (id) => document.getElementById(id);
const writes = (model) => "has_chat_template" in model;

let panes = [];

async function request(path, body, signal) {
  const key = element("key").value.trim();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const { error } = await response.json();
  throw Object.assign(new Error(error.message), { status: response.status });
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function chat(model, part, signal) {
  const messages = [{ role: "user", content: element("message").value }];
  if (model.has_chat_template) messages.unshift({ role: "system", content: element("system").value });
  const body = {
    model: model.id,
    messages,
    temperature: element("temperature").valueAsNumber,
    max_tokens: element("limit").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  let tokens, isCut;
  for await (const { choices, usage } of chunksOf(await request("v1/chat/completions", body, signal))) {
    for (const { delta, finish_reason } of choices) {
      if (delta.reasoning_content) part(".thought").append(delta.reasoning_content);
      if (delta.content) part(".answer").append(delta.content);
      isCut = finish_reason === "length";
    }
    tokens = usage?.completion_tokens;
  }
  return [`${tokens} tokens`, ...(isCut ? ["stopped at the limit"] : [])];
}

// The message is a text, or a whole row as JSON.
function rowOf(text) {
  try {
    const row = JSON.parse(text);
    if (row?.constructor === Object) return row;
  } catch {}
  return { text };
}

async function predict(model, part, signal) {
  const row = rowOf(element("message").value);
  const response = await request("predict", { model: model.id, rows: [row] }, signal);
  const { rows, notes } = await response.json();
  const added = Object.entries(rows[0]).filter(([name]) => !Object.hasOwn(row, name));
  part(".answer").textContent = added.map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join("\n");
  return notes;
}

async function answer({ model, pane }, signal) {
  const part = (selector) => pane.querySelector(selector);
  part(".thought").textContent = part(".answer").textContent = "";
  part(".status").textContent = "Answering…";
  pane.classList.remove("failed");
  try {
    const start = performance.now();
    const notes = await (writes(model) ? chat : predict)(model, part, signal);
    const seconds = ((performance.now() - start) / 1000).toFixed(1);
    part(".status").textContent = [`${seconds} s`, ...notes].join(", ");
  } catch (error) {
    part(".status").textContent = signal.aborted ? "Stopped" : reasonOf(error);
    pane.classList.toggle("failed", !signal.aborted);
  }
}

function reasonOf(error) {
  return error instanceof TypeError ? "The server cannot be reached." : error.message;
}

function show(models) {
  const titles = models.length > 1 ? ["Fine-tune", "Base"] : ["Model"];
  panes = models.map((model, place) => {
    const pane = element("pane").content.firstElementChild.cloneNode(true);
    pane.querySelector("h2").textContent = titles[place];
    pane.querySelector(".name").textContent = model.id;
    return { model, pane };
  });
  element("answers").replaceChildren(...panes.map(({ pane }) => pane).reverse());
  const [first] = models;
  document.title = `${first.id}: nibbletune`;
  element("system").value = first.system_prompt ?? "";
  element("system-field").hidden = !first.has_chat_template;
  for (const field of document.querySelectorAll(".writing")) field.hidden = !writes(first);
  element("ask").hidden = false;
  element("message").focus();
}

async function connect() {
  try {
    show((await (await request("v1/models")).json()).data);
    element("login").hidden = element("fault").hidden = true;
  } catch (error) {
    const needsKey = error.status === 401;
    if (needsKey) element("login").hidden = false;
    element("fault").textContent = needsKey ? "That is not the key." : reasonOf(error);
    element("fault").hidden = needsKey && !element("key").value;
    element("key").focus();
  }
}

element("login").onsubmit = (event) => {
  event.preventDefault();
  connect();
};

element("ask").onsubmit = async (event) => {
  event.preventDefault();
  const asking = new AbortController();
  element("stop").onclick = () => asking.abort();
  element("send").disabled = true;
  element("stop").disabled = false;
  await Promise.all(panes.map((each) => answer(each, asking.signal)));
  element("send").disabled = false;
  element("stop").disabled = true;
};

element("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("send").click();
};

connect();
