import assert from "node:assert/strict";
import { once } from "node:events";
import * as fs from "node:fs";
import { createInterface } from "node:readline";
import { PassThrough } from "node:stream";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { AbortError, type JailedProcess, NotFoundError, PolicyError } from "pinfold";
import { ARMS, Scratch, Sleepers } from "./support.ts";

/** Resolves to the names and arguments of the events up to `close`. */
function recordEvents(child: JailedProcess): Promise<unknown[][]> {
  const events: unknown[][] = [];
  child.on("spawn", () => events.push(["spawn"]));
  child.on("error", (error) => events.push(["error", error.constructor]));
  child.on("exit", (...args) => events.push(["exit", ...args]));
  return new Promise((resolve) =>
    child.on("close", (...args) => resolve([...events, ["close", ...args]])),
  );
}

for (const arm of ARMS) {
  test(`${arm}: streams work while the command runs`, async () => {
    const child = new Scratch().createSandbox({}, { arm }).spawn("cat; exit 3", { shell: true });
    const events = recordEvents(child);
    child.stdin.write("first");
    assert.equal(`${await once(child.stdout, "data")}`, "first");
    child.stdin.end();
    assert.deepEqual(await events, [["spawn"], ["exit", 3, null], ["close", 3, null]]);
    assert.ok(Number.isInteger(child.pid));
    assert.deepEqual([child.exitCode, (await child.wait()).status, child.kill()], [3, 3, false]);
  });

  test(`${arm}: kill sends a signal that the command can handle`, async () => {
    const script = "trap 'exit 7' TERM; echo ready; sleep 600 & wait";
    const child = new Scratch().createSandbox({}, { arm }).spawn(script, { shell: true });
    await once(child.stdout, "data");
    assert.ok(child.kill() && child.killed);
    assert.equal((await child.wait()).status, 7);
  });
}

test("a signal that is sent before the start is delivered", async () => {
  const child = new Scratch().createSandbox().spawn("sleep", ["600"]);
  assert.throws(() => child.kill("SIGNONE" as NodeJS.Signals), PolicyError);
  child.kill("SIGINT");
  assert.equal((await child.wait()).signal, "SIGINT");
});

test("a command that cannot start emits error and close", async () => {
  const sandbox = new Scratch().createSandbox();
  const events = await recordEvents(sandbox.spawn("no-such-program"));
  assert.deepEqual(events, [
    ["error", NotFoundError],
    ["close", null, null],
  ]);
  await assert.rejects(sandbox.spawn("no-such-program").wait(), NotFoundError);
});

test("an error that nothing handles is an uncaught exception", async () => {
  const source = 'import { Sandbox } from "pinfold"; new Sandbox().spawn("no-such-program");';
  await assert.rejects(new Scratch().runModule(source), { code: 1, stderr: /NotFoundError/ });
});

test("an abort kills the jail, and emits error", async () => {
  const [sandbox, sleepers] = [new Scratch().createSandbox(), new Sleepers()];
  const controller = new AbortController();
  const options = { shell: true, signal: controller.signal };
  const events = recordEvents(sandbox.spawn(sleepers.script, options));
  await sleepers.waitForCount(2);
  controller.abort();
  const ending = [
    ["exit", null, "SIGKILL"],
    ["close", null, "SIGKILL"],
  ];
  assert.deepEqual(await events, [["spawn"], ["error", AbortError], ...ending]);
  assert.equal(sleepers.countProcesses(), 0);
  const lateEvents = await recordEvents(sandbox.spawn(sleepers.script, options));
  assert.deepEqual(lateEvents, [
    ["error", AbortError],
    ["close", null, null],
  ]);
});

test("leaving an `await using` block kills the jail", async () => {
  const sleepers = new Sleepers();
  {
    await using child = new Scratch().createSandbox().spawn(sleepers.script, { shell: true });
    child.stdout.pause();
    await sleepers.waitForCount(2);
  }
  assert.equal(sleepers.countProcesses(), 0);
});

test("stdio takes files and further pipes", async () => {
  const scratch = new Scratch();
  const sandbox = scratch.createSandbox();
  await using log = await fs.promises.open(scratch.getPath("outside/log"), "w");
  const script = "cat; echo logged; read line <&3; echo $line-reply >&3";
  const child = sandbox.spawn(script, { shell: true, stdio: ["ignore", log, "inherit", "pipe"] });
  assert.deepEqual([child.stdin, child.stdout, child.stderr], [null, null, null]);
  const channel = child.stdio[3];
  assert.ok(channel);
  channel.write("request\n");
  assert.equal(await text(channel), "request-reply\n");
  await child.wait();
  assert.equal(scratch.readFile("outside/log"), "logged\n");

  assert.throws(() => sandbox.spawn("true", { stdio: ["pipe", new PassThrough()] }), /stdio\[1\]/);
  assert.throws(() => sandbox.spawn("true", { stdio: ["pipe", 9999] }), { code: "EBADF" });
});

test("one jail's output can be piped to another", async () => {
  const sandbox = new Scratch().createSandbox();
  const [producer, consumer] = [sandbox.spawn("seq", ["500000"]), sandbox.spawn("wc", ["-l"])];
  producer.stdout.pipe(consumer.stdin);
  assert.equal(await text(consumer.stdout), "500000\n");
});

test("an inherited stream is in blocking mode", async () => {
  const { stdout } = await new Scratch().runModule(`
    import { Sandbox } from "pinfold";
    process.stdout.write("");
    const script = "print fcntl(STDOUT, F_GETFL, 0) & O_NONBLOCK";
    new Sandbox().spawn("perl", ["-MFcntl", "-e", script], { stdio: "inherit" });`);
  assert.equal(stdout, "0");
});

test("after unref, the process exits and its jail is killed", async () => {
  const [scratch, sleepers] = [new Scratch(), new Sleepers()];
  const exit = scratch.runModule(`
    import { existsSync } from "node:fs";
    import { Sandbox } from "pinfold";
    new Sandbox().spawn(${JSON.stringify(sleepers.script)}, { shell: true, stdio: "ignore" }).unref();
    const timer = setInterval(() => existsSync("stop") && clearInterval(timer), 5);`);
  await sleepers.waitForCount(2);
  scratch.writeFile("ws/stop", "");
  await exit;
  await sleepers.waitForCount(0);
});

test("close follows the exit when a reader has stopped before the end", async () => {
  const child = new Scratch()
    .createSandbox()
    .spawn("echo first; read line; echo second", { shell: true });
  for await (const _ of createInterface({ input: child.stdout })) break;
  child.stdout.pause();
  child.stdin.end("\n");
  assert.equal((await child.wait()).status, 0);
});

test("a pending write does not hide why a command cannot start", async () => {
  const child = new Scratch().createSandbox().spawn("no-such-program");
  child.stdin.end(Buffer.alloc(1 << 20));
  await assert.rejects(child.wait(), NotFoundError);
});
