import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { test } from "node:test";
import {
  HostError,
  JournalError,
  Policy,
  PolicyError,
  type PolicyOptions,
  readJournal,
  Sandbox,
  type SandboxOptions,
  verifyJournal,
  type Warning,
} from "pinfold";
import { ARMS, loadJournal, PACKAGE_DIRECTORY, Scratch, SECRET } from "./support.ts";

test("a policy converts to and from TOML", () => {
  const policy = new Policy({
    write: ".",
    denyWrite: [".git"],
    publish: 8080,
    within: { read: "/" },
  });
  const toml = policy.toToml();
  assert.match(toml, /deny-write = \[".git"\].*publish = \["8080"\].*\[\[within\]\]/s);
  assert.equal(Policy.fromToml(toml).toToml(), toml);
  assert.throws(() => Policy.fromToml("\nraed = []"), { constructor: PolicyError, line: 2 });
});

test("an invalid policy or option is an error in JavaScript's spelling", () => {
  const cases: [object, object, RegExp][] = [
    [{ denyWrit: "a" }, {}, /`denyWrit`; did you mean `denyWrite`/],
    [{ denyWrite: 1 }, {}, /`denyWrite` takes a list/],
    [{ deny: new Set(["a"]) }, {}, /`deny` cannot be/],
    [{ deny: [undefined] }, {}, /`deny`/],
    [{ exec: [] }, {}, /empty `exec` list/],
    [{ profile: "no-such" }, {}, /unknown profile `no-such`/],
    [{ allowHost: "https://example.com" }, {}, /example\.com/],
    [{}, { arm: "other" }, /unknown arm `other`/],
    [{}, { jornal: "a" }, /`jornal`.*`journalSync`/],
  ];
  for (const [policy, options, message] of cases) {
    const createSandbox = () => new Sandbox(policy as PolicyOptions, options as SandboxOptions);
    assert.throws(createSandbox, { constructor: PolicyError, message });
  }
});

test("a policy file is protected from the commands that run under it", async () => {
  const scratch = new Scratch();
  scratch.writeFile("ws/policy.toml", 'write = ["."]');
  const policy = (await Policy.fromFile(scratch.getPath("ws/policy.toml"))).merge({
    cwd: scratch.workspace,
  });
  const sandbox = await Sandbox.create(policy);
  await sandbox.run("echo a >other; echo a >policy.toml", { shell: true });
  assert.deepEqual(
    [scratch.readFile("ws/other"), scratch.readFile("ws/policy.toml")],
    ["a\n", 'write = ["."]'],
  );
});

test("withPolicy replaces the policy, and within narrows one", async () => {
  const scratch = new Scratch();
  const policy = new Policy({ cwd: scratch.workspace, read: scratch.root });
  const sandbox = new Sandbox(policy.within({ read: "." }), { spares: 1, onWarning: () => {} });
  assert.equal((await sandbox.run("cat", ["../outside/secret"])).stdout, "");
  const widerSandbox = await sandbox.withPolicy(policy);
  await sandbox.close();
  assert.equal((await widerSandbox.run("cat", ["../outside/secret"])).stdout, SECRET);
  await assert.rejects(sandbox.run("true"), /closed/);
});

test("check, checkAccess and doctor describe the policy and the host", async () => {
  const scratch = new Scratch();
  const sandbox = scratch.createSandbox({ write: ".", deny: ".env" }, { arm: "native" });
  const { arm, grants, denies } = await sandbox.check();
  assert.deepEqual([arm, denies[0]], ["native", `deny ${scratch.getPath("ws/.env")}`]);
  assert.ok(grants.some(({ access, path }) => access === "write" && path === scratch.workspace));
  assert.ok((await sandbox.checkAccess("write", "file")).allowed);
  const { allowed, remedies } = await sandbox.checkAccess("read", "../outside/secret");
  assert.deepEqual([allowed, remedies.length], [false, 1]);
  const diagnosis = await sandbox.doctor();
  assert.deepEqual(
    diagnosis.arms.map((row) => [row.arm, row.unusable]),
    ARMS.map((name) => [name, null]),
  );

  const withoutBwrap = scratch.createSandbox(
    {},
    { arm: "bwrap", bwrap: scratch.getPath("absent") },
  );
  await assert.rejects(withoutBwrap.run("true"), HostError);
});

test("warnings go to onWarning, or once to process.emitWarning", async () => {
  const [scratch, warnings] = [new Scratch(), [] as Warning[]];
  const policy = { write: ".", read: "absent" };
  await scratch
    .createSandbox(policy, { onWarning: (warning) => warnings.push(warning) })
    .run("true");
  assert.match(warnings[0]?.message ?? "", /absent/);
  const { stderr } = await scratch.runModule(`
    import { Sandbox } from "pinfold";
    const sandbox = new Sandbox(${JSON.stringify(policy)});
    await sandbox.run("true");
    await sandbox.run("true");`);
  assert.equal(stderr.match(/PinfoldWarning: .*absent/g)?.length, 1);
});

test("the journal records commands and guards, and a change to it is detected", async () => {
  const scratch = new Scratch();
  const journal = scratch.getPath("journal.jsonl");
  const sandbox = scratch.createSandbox({ write: "." }, { journal });
  await sandbox.run("touch", ["file"]);
  const guard = sandbox.guard();
  await Promise.all(Array.from({ length: 600 }, () => guard.readFile("file")));
  const records = await loadJournal(journal);
  assert.equal(typeof records[0]?.landlock_abi, "number");
  const { events, head } = await verifyJournal(journal);
  assert.ok(events > 600 && events === records.length);

  const lines = scratch.readFile("journal.jsonl").split("\n");
  scratch.writeFile("journal.jsonl", `${lines.slice(0, 3).join("\n")}\n`);
  await assert.rejects(verifyJournal(journal, { head }), JournalError);
  scratch.writeFile("journal.jsonl", lines.toSpliced(1, 1).join("\n"));
  await assert.rejects(verifyJournal(journal), { constructor: JournalError, line: 2 });
  scratch.writeFile("journal.jsonl", `${lines[0]}\nnot a record\n`);
  const reader = readJournal(journal);
  assert.equal((await reader.next()).value?.event, "run.begin");
  await assert.rejects(reader.next(), { constructor: JournalError, line: 2 });
  await assert.rejects(loadJournal(scratch.getPath("absent")), { code: "ENOENT" });
});

for (const arm of ARMS) {
  test(`${arm}: a network rule allows one port of a server in this process`, async () => {
    await using server = createServer((_request, response) => response.end("response"));
    await once(server.listen(0, "127.0.0.1"), "listening");
    const { port } = server.address() as AddressInfo;
    for (const allowedPort of [port, port - 1]) {
      const sandbox = new Scratch().createSandbox(
        { allowHost: `localhost:${allowedPort}` },
        { arm },
      );
      const { stdout } = await sandbox.run("curl", ["-s", `http://127.0.0.1:${port}`]);
      assert.equal(stdout, allowedPort === port ? "response" : "");
      assert.equal(
        (await sandbox.checkConnection(`localhost:${port}`)).allowed,
        allowedPort === port,
      );
    }
  });
}

test("the package installs the command, and can be loaded with require", async () => {
  const { version } = JSON.parse(fs.readFileSync(join(PACKAGE_DIRECTORY, "package.json"), "utf8"));
  const output = execFileSync(join(PACKAGE_DIRECTORY, "../.bin/pinfold"), ["--version"]);
  assert.equal(`${output}`, `pinfold ${version}\n`);
  const script = 'typeof require("pinfold").Sandbox';
  assert.equal(`${execFileSync(process.execPath, ["-p", script])}`, "function\n");
});

test("copying a Policy throws, instead of dropping its denies", () => {
  const policy = new Policy({ deny: ".env" });
  for (const original of [policy, policy.merge({ read: "." })]) {
    assert.throws(() => ({ ...original, write: "." }), PolicyError);
    assert.throws(() => structuredClone(original), PolicyError);
    assert.throws(() => JSON.stringify(original), PolicyError);
  }
});

test("an argument of the wrong type is an error, and is never ignored", async () => {
  const scratch = new Scratch();
  const sandbox = scratch.createSandbox();
  const calls: [object, string, ...unknown[]][] = [
    [sandbox, "run", "touch", ["file"], 5000],
    [sandbox, "run", "touch", ["file"], () => {}],
    [sandbox, "run", "touch", ["file"], {}, () => {}],
    [sandbox, "run", "touch", ["file"], { env: ["A=b"] }],
    [sandbox, "run", "touch", ["file"], { extraEnv: "A=b" }],
    [sandbox, "run", "touch", ["file"], { clearEnv: true }],
    [sandbox, "run", "touch", ["file"], { max_cpu: 1000 }],
    [sandbox, "spawn", "touch", new Set(["file"])],
    [sandbox, "wrap", "touch", ["file"], 3],
    [sandbox.guard(), "mkdir", "directory", 0o700],
    [sandbox.guard(), "writeFile", "file", "", 0o600],
    [sandbox.guard(), "stat", ".", { bigint: true }],
    [sandbox.guard(), "readdir", ".", "buffer"],
    [Sandbox, "create", {}, "journal.jsonl"],
    [{ verifyJournal }, "verifyJournal", "journal.jsonl", "0".repeat(64)],
  ];
  for (const [target, method, ...args] of calls) {
    const callMethod = async () => Reflect.apply(Reflect.get(target, method), target, args);
    await assert.rejects(callMethod, PolicyError, `${method} ${args}`);
  }
  assert.deepEqual(fs.readdirSync(scratch.workspace), []);
  assert.equal((await sandbox.run("true", { env: process.env })).status, 0);
});
