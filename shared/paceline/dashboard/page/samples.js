// The model's latest sample, or an earlier one that was chosen.

import { get } from "./api.js";
import { $, el, fill } from "./dom.js";
import { whole } from "./format.js";

let shown;

export async function showSamples(run) {
  const { samples } = await get("samples", { run });
  const choice = $("sample-choice");
  $("samples").hidden = !samples.length;
  if (!samples.length) return;
  const chosen = choice.selectedIndex > 0 && samples.find(({ name }) => name === choice.value);
  const { name } = chosen || samples[0];
  fill(choice, samples.map((sample) => el("option", { value: sample.name }, `step ${whole(sample.step)}`)));
  choice.value = name;
  choice.onchange = () => showSamples(run);
  if (shown !== `${run}/${name}`) {
    const content = await contentOf(await get(`samples/${name}`, { run }), name);
    URL.revokeObjectURL($("sample").firstChild?.src ?? "");
    $("sample").replaceChildren(content);
    shown = `${run}/${name}`;
  }
}

async function contentOf(blob, name) {
  if (name.endsWith(".txt")) return el("pre", {}, await blob.text());
  return el("img", { src: URL.createObjectURL(blob), alt: "Pictures that the model drew" });
}
