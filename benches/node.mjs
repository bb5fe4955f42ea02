// The driver of the Node.js package: see src/driver.rs. Its argument is the npm prefix of srt.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { createInterface } from "node:readline";
import { CheckpointStore, Policy, readJournal, Sandbox } from "pinfold";

const READ_COUNT = 200;

const sandboxes = new Map();
let srt;

function getSandbox(mode) {
  const options = mode === "spares" ? { arm: "native", spares: 2 } : { arm: mode };
  return sandboxes.getOrInsertComputed(mode, () => new Sandbox({ write: ["."] }, options));
}

async function loadSrt() {
  const require = createRequire(resolve(process.argv[2], "package.json"));
  const { SandboxManager } = await import(require.resolve("@anthropic-ai/sandbox-runtime"));
  await SandboxManager.initialize({
    network: { allowedDomains: [], deniedDomains: [] },
    filesystem: { denyRead: [], allowWrite: ["."], denyWrite: [] },
  });
  return SandboxManager;
}

/** Returns the mean duration of `operation` in seconds. */
async function timeCalls(callCount, operation) {
  const startTime = performance.now();
  for (let index = 0; index < callCount; index++) await operation();
  return (performance.now() - startTime) / 1000 / callCount;
}

function checkStatus(status) {
  if (status !== 0) throw new Error(`the command exited with ${status}`);
}

async function runScript(sandbox) {
  checkStatus((await sandbox.run("sh", ["work.sh"])).status);
}

async function performOperation(operation) {
  if (operation === "read-journal") {
    for await (const _ of readJournal("../journal"));
    return;
  }
  await using sandbox = await Sandbox.create(await Policy.fromFile("../policy.toml"));
  if (operation === "check") {
    await sandbox.check();
  } else if (operation === "roll-back") {
    const recording = await new CheckpointStore().begin();
    await runScript(sandbox.withCheckpoint(recording));
    await (await recording.finish()).rollback();
  } else {
    await runScript(sandbox);
  }
}

const handlers = {
  perform: (operation) => timeCalls(1, () => performOperation(operation)),
  dispatch(mode) {
    const sandbox = getSandbox(mode);
    return timeCalls(1, async () => checkStatus((await sandbox.run("/bin/true")).status));
  },
  async peer() {
    srt ??= await loadSrt();
    const seconds = await timeCalls(1, async () => {
      const child = spawn(await srt.wrapWithSandbox("/bin/true"), { shell: true });
      checkStatus((await once(child, "close"))[0]);
    });
    // Removes the mount points that srt created in the working directory.
    srt.cleanupAfterCommand();
    return seconds;
  },
  "plain-read": (file) => timeCalls(READ_COUNT, () => readFile(file, "utf8")),
  "guarded-read"(file) {
    const guard = getSandbox("auto").guard();
    return timeCalls(READ_COUNT, () => guard.readFile(file, "utf8"));
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [request, argument] = line.split(" ");
  try {
    console.log(await handlers[request](argument));
  } catch (error) {
    console.log(error.message.split("\n")[0]);
  }
}
await srt?.reset();
