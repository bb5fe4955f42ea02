import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { test } from "node:test";
import { CheckpointStore, OsError, parseRunStatus, type WrappedCommand } from "pinfold";
import { Scratch, SECRET } from "./support.ts";

function runWrapped({ command, args, env }: WrappedCommand, cwd?: string) {
  return spawnSync(command, args, { env, cwd, encoding: "utf8", stdio: Array(5).fill("pipe") });
}

test("a symlink planted after wrap is refused, which the status tells from exit code 125", async () => {
  const scratch = new Scratch();
  scratch.writeFile("ws/data/secret", "public");
  const sandbox = scratch.createSandbox({ read: "data" });
  const wrapped = await sandbox.wrap("cat data/secret; exit 125", { shell: true, statusFd: 3 });
  const admitted = runWrapped(wrapped);
  assert.deepEqual([admitted.status, admitted.stdout], [125, "public"]);
  assert.partialDeepStrictEqual(parseRunStatus(admitted.output[3] ?? ""), {
    outcome: "exited",
    code: 125,
  });

  fs.rmSync(scratch.getPath("ws/data"), { recursive: true });
  fs.symlinkSync("../outside", scratch.getPath("ws/data"));
  const refused = runWrapped(wrapped);
  assert.deepEqual([refused.status, refused.stdout], [125, ""]);
  const { outcome, code, error } = parseRunStatus(refused.output[3] ?? "");
  assert.deepEqual([outcome, code, error?.kind], ["refused", null, "refused"]);
  assert.match(error?.hints[0] ?? "", /new Policy\(\{ read: /);
  assert.throws(() => parseRunStatus(""), OsError);
});

test("a wrapped command receives its options, and no value is in its argv", async () => {
  const scratch = new Scratch();
  fs.mkdirSync(scratch.getPath("ws/directory"));
  const store = new CheckpointStore({ directory: scratch.getPath("store") });
  const statusFile = scratch.getPath("status.json");
  const script = "echo $0 $TOKEN >&4; touch file; kill -USR1 $$";
  const wrapped = await scratch.createSandbox().wrap("sh", ["-c", script], {
    argv0: "name",
    extraEnv: { TOKEN: SECRET },
    passFds: [4],
    inheritCwd: true,
    statusFile,
    checkpoint: store,
  });
  assert.ok(!wrapped.args.join().includes(SECRET));
  assert.equal(runWrapped(wrapped, scratch.getPath("ws/directory")).output[4], `name ${SECRET}\n`);
  const { signal, checkpoint } = parseRunStatus(fs.readFileSync(statusFile));
  assert.equal(signal, "SIGUSR1");
  const changes = await (await store.get(checkpoint ?? "")).diff();
  assert.deepEqual(
    changes.map(({ path }) => path),
    [scratch.getPath("ws/directory/file")],
  );
});
