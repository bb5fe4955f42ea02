// Runs each example of docs/node.md, which is the package's README.

import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { PACKAGE_DIRECTORY, Scratch, SECRET } from "./support.ts";

const manual = fs.readFileSync(join(PACKAGE_DIRECTORY, "README.md"), "utf8");
const examples = [...manual.matchAll(/^```js\n(.*?)^```/gms)].map((match) => match[1] as string);
assert.notEqual(examples.length, 0);

for (const [index, example] of examples.entries()) {
  test(`example ${index + 1} of the manual prints what its comments say`, async () => {
    const scratch = new Scratch();
    scratch.writeFile("ws/.env", SECRET);
    scratch.writeFile(
      "ws/Makefile",
      "all:\n\t@mkdir -p out && echo done >out/report.txt && echo built\n",
    );
    const { stdout } = await scratch.runModule(example);
    const expected = [...example.matchAll(/\/\/ Prints: (.*)/g)].map((match) => match[1]);
    assert.deepEqual(stdout.split("\n").filter(Boolean), expected);
  });
}
