// node bundle.js OUT STAMP: writes the panel's files to OUT, and then STAMP to OUT/.sources. `build` runs this.

import { cpSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { argv } from "node:process";
import { fileURLToPath } from "node:url";

import { build } from "esbuild";

const here = dirname(fileURLToPath(import.meta.url));
const [out, stamp] = argv.slice(2);

// Cockpit serves PatternFly's fonts itself, and the panel uses none of the other assets.
const cockpitFonts = {
  name: "cockpit-fonts",
  setup(bundler) {
    bundler.onResolve({ filter: /\.(woff2|svg)$/ }, ({ path }) => ({
      path: path.replace("./assets/fonts/", "../../static/fonts/"),
      external: true,
    }));
  },
};

function licenceOf(directory) {
  const { name, version, license } = JSON.parse(readFileSync(join(directory, "package.json"), "utf8"));
  const files = readdirSync(directory).filter((file) => /^licen[cs]e/i.test(file));
  const texts = files.map((file) => readFileSync(join(directory, file), "utf8"));
  return [`==== ${name} ${version}: ${license}\n`, ...texts].join("\n");
}

const { metafile } = await build({
  absWorkingDir: here,
  entryPoints: ["src/index.tsx"],
  outdir: out,
  bundle: true,
  minify: true,
  metafile: true,
  target: "es2022",
  jsx: "automatic",
  plugins: [cockpitFonts],
});

const inputs = Object.values(metafile.outputs).flatMap((output) => Object.keys(output.inputs));
const packages = new Set(inputs.flatMap((path) => path.match(/.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []));
const licences = [...packages].sort().map((directory) => licenceOf(join(here, directory)));
writeFileSync(join(out, "licences.txt"), licences.join("\n"));
cpSync(join(here, "static"), out, { recursive: true });
writeFileSync(join(out, ".sources"), stamp);
