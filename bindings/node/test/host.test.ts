// What the package does to the process that loads it.

import assert from "node:assert/strict";
import { once } from "node:events";
import * as fs from "node:fs";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { Worker } from "node:worker_threads";
import { InternalError, Sandbox } from "pinfold";
import {
  ARMS,
  countDescriptors,
  listChildren,
  PACKAGE_DIRECTORY,
  Scratch,
  Sleepers,
  waitUntil,
} from "./support.ts";

const JAIL_COUNT = 2000;
const CONCURRENCY = 16;

/** Runs one jail. The index selects how it starts and ends. */
async function runJail(sandbox: Sandbox, index: number): Promise<void> {
  switch (index % 20) {
    case 0:
      return assert.rejects(sandbox.run("sleep", ["600"], { signal: AbortSignal.timeout(1) }));
    case 1:
      return assert.ok((await sandbox.run("sleep", ["600"], { timeout: 1 })).timedOut);
    case 2:
      return assert.rejects(sandbox.spawn("/no/such/program").wait());
    case 3:
    case 4:
    case 5: {
      const child = sandbox.spawn("cat");
      child.stdin.end(`${index}`);
      return assert.equal((await Promise.all([text(child.stdout), child.wait()]))[0], `${index}`);
    }
    default:
      assert.equal((await sandbox.run("echo", [`${index}`])).stdout, `${index}\n`);
  }
}

/** Runs `jailCount` jails, spread over the arms, and closes the sandboxes. */
async function runJails(jailCount: number): Promise<void> {
  await using stack = new AsyncDisposableStack();
  const scratch = new Scratch();
  const sandboxes = ARMS.map((arm) => stack.use(scratch.createSandbox({ write: "." }, { arm })));
  let nextIndex = 0;
  const runSerially = async () => {
    for (let index = nextIndex++; index < jailCount; index = nextIndex++) {
      await runJail(sandboxes[index % sandboxes.length] as Sandbox, index);
    }
  };
  await Promise.all(Array.from({ length: CONCURRENCY }, runSerially));
}

test("2,000 jails, 16 at a time, leave no descriptor, child or thread", async () => {
  // libuv creates its thread pool and a spare descriptor on first use.
  await runJails(6);
  const countThreads = () => fs.readdirSync("/proc/self/task").length;
  const [descriptorCount, threadCount] = [countDescriptors(), countThreads()];
  await runJails(JAIL_COUNT);
  assert.deepEqual(listChildren(), []);
  assert.equal(countDescriptors(), descriptorCount);
  await waitUntil("the jails' threads have exited", () => countThreads() <= threadCount);
});

test("sandboxes that are never closed do not accumulate descriptors", async () => {
  const [scratch, initialCount] = [new Scratch(), countDescriptors()];
  const options = { journal: scratch.getPath("journal.jsonl") };
  for (let index = 0; index < 600; index++) {
    await Sandbox.create({ system: false }, options);
  }
  await waitUntil("most journals are closed", () => countDescriptors() - initialCount < 300);
});

test("running jails occupy neither the event loop nor libuv's thread pool", async () => {
  const [sandbox, sleepers, controller] = [
    new Scratch().createSandbox(),
    new Sleepers(),
    new AbortController(),
  ];
  const options = { shell: true, signal: controller.signal };
  const results = Promise.allSettled(
    Array.from({ length: 8 }, () => sandbox.run(sleepers.script, options)),
  );
  await sleepers.waitForCount(16);
  assert.ok((await fs.promises.stat(".")).isDirectory());
  assert.deepEqual(await sandbox.guard().readdir("."), []);
  assert.equal(sleepers.countProcesses(), 16);
  controller.abort();
  await results;
});

test("garbage collection does not end a running jail", async () => {
  const { stdout } = await new Scratch().runModule(`
    import { setTimeout } from "node:timers/promises";
    import { setFlagsFromString } from "node:v8";
    import { runInNewContext } from "node:vm";
    import { writeFileSync } from "node:fs";
    import { Sandbox } from "pinfold";
    setFlagsFromString("--expose-gc");
    const script = "until [ -e stop ]; do sleep 0.01; done; echo finished";
    new Sandbox({ read: "." }).run(script, { shell: true }).then(({ stdout }) => console.log(stdout));
    for (let round = 0; round < 3; round++) runInNewContext("gc")(await setTimeout(10));
    writeFileSync("stop", "");`);
  assert.equal(stdout, "finished\n\n");
});

test("a worker runs jails with its own process.env, and terminating it kills them", async () => {
  const [scratch, sleepers] = [new Scratch(), new Sleepers()];
  scratch.writeFile(
    "worker.mjs",
    `
    import { parentPort, workerData } from "node:worker_threads";
    import { Sandbox } from "pinfold";
    const sandbox = new Sandbox({ read: ".", env: "NAME" });
    process.env.NAME = "worker";
    parentPort.postMessage((await sandbox.run("echo $NAME", { shell: true })).stdout);
    sandbox.spawn(workerData, { shell: true });
    await sandbox.run(workerData, { shell: true });`,
  );
  const worker = new Worker(scratch.getPath("worker.mjs"), { workerData: sleepers.script });
  try {
    assert.deepEqual(await once(worker, "message"), ["worker\n"]);
    await sleepers.waitForCount(4);
  } finally {
    await worker.terminate();
  }
  await sleepers.waitForCount(0);
  assert.equal((await scratch.createSandbox().run("true")).status, 0);
});

test("a process survives the termination of the only worker that loaded the addon", async () => {
  const scratch = new Scratch();
  scratch.writeFile(
    "worker.mjs",
    `
    import { parentPort } from "node:worker_threads";
    import { Sandbox } from "pinfold";
    const sandbox = new Sandbox({ read: "." }, { spares: 1 });
    for (let index = 0; index < 4; index++) sandbox.run("true"), sandbox.guard().readdir(".");
    parentPort.postMessage("started");`,
  );
  const { stdout } = await scratch.runModule(`
    import { once } from "node:events";
    import { Worker } from "node:worker_threads";
    for (let round = 0; round < 5; round++) {
      const worker = new Worker("../worker.mjs");
      await once(worker, "message");
      await worker.terminate();
    }
    console.log("survived");`);
  assert.equal(stdout, "survived\n");
});

const { addon, checkReply } = await import(`${PACKAGE_DIRECTORY}/dist/native.js`);

test("a panic is an exception", {
  skip: !addon.panicInPool && "SKIPPED: needs --debug",
}, async () => {
  const reply = await addon.panicInPool();
  assert.throws(() => checkReply(reply), {
    constructor: InternalError,
    message: /requested by a test/,
  });
});
