import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { getEventListeners } from "node:events";
import * as fs from "node:fs";
import { test } from "node:test";
import {
  AbortError,
  CannotRunError,
  MaxBufferError,
  NotFoundError,
  PolicyError,
  RefusedError,
  type RunOptions,
} from "pinfold";
import { ARMS, Scratch, SECRET, Sleepers } from "./support.ts";

for (const arm of ARMS) {
  test(`${arm}: a command reads only what is granted`, async () => {
    const scratch = new Scratch();
    const script = "cat ../outside/secret";
    const denied = await scratch
      .createSandbox({ write: "." }, { arm })
      .run(script, { shell: true });
    assert.deepEqual([denied.status, denied.stdout], [1, ""]);
    const sandbox = scratch.createSandbox({ write: ".", read: "../outside" }, { arm });
    assert.equal((await sandbox.run(script, { shell: true })).stdout, SECRET);
  });

  test(`${arm}: a timeout kills every process in the jail`, async () => {
    const [sandbox, sleepers] = [new Scratch().createSandbox({}, { arm }), new Sleepers()];
    const result = await sandbox.run(sleepers.script, { shell: true, timeout: 200 });
    assert.deepEqual([result.status, result.timedOut, result.killCause], [null, true, "timeout"]);
    assert.equal(sleepers.countProcesses(), 0);
  });

  test(`${arm}: an abort kills every process in the jail before the promise rejects`, async () => {
    const [sandbox, sleepers] = [new Scratch().createSandbox({}, { arm }), new Sleepers()];
    const controller = new AbortController();
    const result = sandbox.run(sleepers.script, { shell: true, signal: controller.signal });
    await sleepers.waitForCount(2);
    controller.abort("the reason");
    await assert.rejects(result, { name: "AbortError", code: "ABORT_ERR", cause: "the reason" });
    assert.equal(sleepers.countProcesses(), 0);
  });
}

test("the result has the status, the signal and both streams", async () => {
  const sandbox = new Scratch().createSandbox();
  assert.deepEqual(await sandbox.run("sh", ["-c", "echo é; echo error >&2; exit 125"]), {
    status: 125,
    signal: null,
    stdout: "é\n",
    stderr: "error\n",
    timedOut: false,
    killCause: null,
    journalError: null,
    explanation: null,
  });
  const { status, signal } = await sandbox.run("kill -USR1 $$", { shell: true });
  assert.deepEqual([status, signal], [null, "SIGUSR1"]);
});

test("input and output larger than a pipe are transferred unchanged", async () => {
  const [sandbox, input] = [new Scratch().createSandbox(), randomBytes(3 << 20)];
  const { stdout, stderr } = await sandbox.run("tee", ["/dev/stderr"], {
    input,
    encoding: "buffer",
  });
  assert.ok(stdout.equals(input) && stderr.equals(input));
  assert.equal((await sandbox.run("true", { input })).status, 0);
  assert.equal((await sandbox.run("cat", { input: "" })).stdout, "");
});

test("output past maxBuffer kills the jail", async () => {
  const sandbox = new Scratch().createSandbox();
  const error = await sandbox.run("yes", { maxBuffer: 4 }).catch((error: unknown) => error);
  assert.ok(error instanceof MaxBufferError);
  assert.equal(error.stdout, "y\ny\n");
  assert.equal((await sandbox.run("echo", ["abc"], { maxBuffer: 4 })).stdout, "abc\n");
  assert.equal((await sandbox.run("echo", { maxBuffer: Infinity })).stdout, "\n");
});

test("an abort can precede the start, and a finished run leaves no listener", async () => {
  const scratch = new Scratch();
  const sandbox = scratch.createSandbox();
  await assert.rejects(sandbox.run("touch", ["file"], { signal: AbortSignal.abort() }), AbortError);
  assert.deepEqual(fs.readdirSync(scratch.workspace), []);

  const controller = new AbortController();
  await sandbox.run("true", { signal: controller.signal });
  assert.deepEqual(getEventListeners(controller.signal, "abort"), []);
  const result = sandbox.run("sleep", ["600"], { signal: controller.signal });
  controller.abort();
  await assert.rejects(result, AbortError);
});

test("env replaces the environment, and extraEnv changes it", async () => {
  const sandbox = new Scratch().createSandbox({ env: ["FIRST=1", "SECOND=2"] });
  assert.equal((await sandbox.run("/usr/bin/env", { env: { ONLY: "x" } })).stdout, "ONLY=x\n");
  const extraEnv = { SECOND: undefined, THIRD: "3" };
  const { stdout } = await sandbox.run("echo $FIRST,$SECOND,$THIRD", { shell: true, extraEnv });
  assert.equal(stdout, "1,,3\n");
});

test("the policy passes variables of process.env as it was at the call", async () => {
  const sandbox = new Scratch().createSandbox({ env: "PASSED" });
  Object.assign(process.env, { PASSED: "before", WITHHELD: SECRET });
  const result = sandbox.run("echo $PASSED$WITHHELD", { shell: true });
  process.env.PASSED = "after";
  assert.equal((await result).stdout, "before\n");
});

test("arguments and paths need not be UTF-8", async () => {
  const scratch = new Scratch();
  const directory = Buffer.concat([Buffer.from(scratch.getPath("ws/name")), Buffer.of(0xff)]);
  fs.mkdirSync(directory);
  const sandbox = scratch.createSandbox({ write: [Buffer.from(".")] });
  await sandbox.run("touch", [Buffer.of(0xfe)], { cwd: directory });
  assert.deepEqual(fs.readdirSync(directory, "buffer"), [Buffer.of(0xfe)]);
  assert.deepEqual(await sandbox.guard().readdir(directory), [Buffer.of(0xfe)]);
});

test("limits reach the command, and signals that Node.js ignores do not stay ignored", async () => {
  const sandbox = new Scratch().createSandbox();
  const limits = { maxCpu: 1500, maxAddressSpace: 2 ** 33 };
  const { stdout } = await sandbox.run("ulimit -t; ulimit -v", { shell: true, ...limits });
  assert.equal(stdout, `2\n${2 ** 23}\n`);
  const result = await sandbox.run("exec yes >file", { shell: true, maxFileSize: 1000 });
  assert.deepEqual([result.signal, result.killCause], ["SIGXFSZ", "file_size"]);
  assert.equal((await sandbox.run("yes | head -1", { shell: true })).stderr, "");
});

test("explain suggests a grant in JavaScript syntax", async () => {
  const scratch = new Scratch();
  const { explanation } = await scratch
    .createSandbox()
    .run("cat", ["../outside/secret"], { explain: true, extraEnv: { LC_ALL: "C" } });
  const path = scratch.getPath("outside/secret");
  assert.deepEqual(explanation?.remedies, [
    { remedy: `new Policy({ read: ["${path}"] })`, paths: [path] },
  ]);
});

test("a command that cannot start rejects with a typed error", async () => {
  const scratch = new Scratch();
  const sandbox = scratch.createSandbox();
  await assert.rejects(sandbox.run("no-such-program"), {
    constructor: NotFoundError,
    code: "ENOENT",
  });
  await assert.rejects(sandbox.run("echo a | cat"), { message: /\{ shell: true \}/ });
  scratch.writeFile("ws/text", "");
  await assert.rejects(sandbox.run("./text"), CannotRunError);

  fs.symlinkSync("../outside", scratch.getPath("ws/data"));
  const resolved = scratch.getPath("outside");
  await assert.rejects(scratch.createSandbox({ read: "data" }).run("true"), {
    constructor: RefusedError,
    name: "RefusedError",
    access: "read",
    path: scratch.getPath("ws/data"),
    resolved,
    hints: [`to allow it, grant the target: new Policy({ read: ["${resolved}"] })`],
  });
});

test("an invalid option is an error that names it, and nothing runs", async () => {
  const scratch = new Scratch();
  const sandbox = scratch.createSandbox();
  const cases: [object, RegExp][] = [
    [{ maxMemroy: 1 }, /`maxMemroy`.*`maxMemory`/],
    [{ maxMemory: Number.NaN }, /`maxMemory` cannot be NaN/],
    [{ maxMemory: "1G" }, /`maxMemory`/],
    [{ timeout: -1 }, /`timeout`/],
    [{ timeout: "5" }, /`timeout`/],
    [{ maxBuffer: -1 }, /`maxBuffer`/],
    [{ encoding: "klingon" }, /`encoding`/],
    [{ signal: true }, /`signal`/],
    [{ shell: true }, /`args` cannot be used with `shell`/],
    [{ env: { NAME: "a\0b" } }, /`NAME` contains a NUL byte/],
    [{ cwd: "\ud800" }, /`cwd` contains an unpaired surrogate/],
  ];
  for (const [options, message] of cases) {
    const result = sandbox.run("touch", ["file"], options as RunOptions);
    await assert.rejects(result, { constructor: PolicyError, message });
  }
  assert.deepEqual(fs.readdirSync(scratch.workspace), []);
});
