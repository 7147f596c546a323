// The vendored Konva as an ES module. Its script defines a global.
import "../vendor/konva/konva.min.js";

// Konva empties its container with `innerHTML = ""`. The Content-Security-Policy still rejects any other markup.
globalThis.trustedTypes?.createPolicy("default", { createHTML: (markup) => (markup === "" ? markup : null) });

export const { Konva } = globalThis;
