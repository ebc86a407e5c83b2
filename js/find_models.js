// Points a workflow at the user's own copy of a model that is in a subfolder or has been renamed.
import { app } from "../../scripts/app.js";

let catalogue;

function find(model, files) {
  const sorted = [...files].sort((a, b) => a.length - b.length || (a < b ? -1 : 1));
  const alias = new RegExp(model.alias, "i");
  return sorted.find((file) => file.split(/[\\/]/).pop() === model.name) ?? sorted.find((file) => alias.test(file));
}

function filesOffered(type) {
  const [spec] = Object.values(LiteGraph.registered_node_types[type]?.nodeData?.input?.required ?? {});
  return Array.isArray(spec?.[0]) ? spec[0] : (spec?.[1]?.options ?? []);
}

app.registerExtension({
  name: "InstantStylePlus.findModels",
  async beforeConfigureGraph(graph) {
    if (!graph.nodes?.some((node) => node.type?.startsWith("ISP"))) return;
    catalogue ??= await (await fetch(new URL("models.json", import.meta.url))).json();
    for (const node of graph.nodes) {
      const model = catalogue.find(({ name }) => name === node.widgets_values?.[0]);
      const found = model && node.properties?.models && find(model, filesOffered(node.type));
      if (!found || found === model.name) continue;
      node.widgets_values[0] = found;
      delete node.properties.models;
      app.extensionManager.toast.add({ severity: "info", summary: `Using ${found}`, life: 5000 });
    }
  },
});
