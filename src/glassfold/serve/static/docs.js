// Lets a reader try each route, starting from the example in openapi.json.
const { paths } = await (await fetch("openapi.json")).json();

for (const route of document.querySelectorAll(".route")) {
  const { path, method } = route.dataset;
  const [body, button, shown] = ["textarea", "button", "pre"].map((tag) => route.querySelector(tag));
  const example = paths[path][method].requestBody?.content["application/json"].example;
  if (body) body.value = JSON.stringify(example ?? { rows: [] }, null, 2);
  let latest = 0;
  button.addEventListener("click", async () => {
    const mine = ++latest;
    let text;
    try {
      const headers = { "content-type": "application/json" };
      const response = await fetch(`.${path}`, { method, headers, body: body?.value });
      text = `${response.status}\n${JSON.stringify(await response.json(), null, 2)}`;
    } catch {
      text = "The service does not answer.";
    }
    if (mine === latest) Object.assign(shown, { textContent: text, hidden: false });
  });
}
