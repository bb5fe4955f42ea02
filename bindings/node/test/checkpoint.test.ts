import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { CheckpointStore, PolicyError } from "pinfold";
import { Scratch } from "./support.ts";

async function recordChanges(scratch: Scratch, store: CheckpointStore) {
  scratch.writeFile("ws/modified", "before");
  const recording = await store.begin(scratch.workspace, "the description");
  const sandbox = scratch.createSandbox().withCheckpoint(recording);
  await sandbox.run("printf after >modified", { shell: true });
  await sandbox.guard().writeFile("created", "new");
  assert.equal(recording.failure, null);
  return recording.finish();
}

test("the changes of commands and guards are listed and rolled back", async () => {
  const scratch = new Scratch();
  const store = new CheckpointStore({ directory: scratch.getPath("store"), retention: 3_600_000 });
  const checkpoint = await recordChanges(scratch, store);
  assert.deepEqual([checkpoint.state, checkpoint.description], ["recorded", "the description"]);
  assert.equal(Math.round((+checkpoint.expires - +checkpoint.started) / 3_600_000), 1);
  assert.deepEqual(await store.list(), [checkpoint]);
  assert.equal((await store.latest(scratch.workspace))?.id, checkpoint.id);

  const [created, modified] = await checkpoint.diff();
  assert.deepEqual([created?.op, await created?.readBefore()], ["create", null]);
  assert.deepEqual(
    [modified?.path, modified?.contentChanged],
    [scratch.getPath("ws/modified"), true],
  );
  assert.equal(`${await modified?.readBefore()} ${await modified?.readAfter()}`, "before after");

  await assert.rejects(checkpoint.rollback({ paths: [] }), PolicyError);
  assert.ok((await checkpoint.rollback()).restored);
  assert.deepEqual(fs.readdirSync(scratch.workspace), ["modified"]);
  assert.equal(scratch.readFile("ws/modified"), "before");
  assert.equal((await store.get(checkpoint.id)).state, "rolled-back");
  assert.equal(await store.prune(), 0);
  await checkpoint.remove();
  await assert.rejects(store.get(checkpoint.id));
});

test("a conflict stops a rollback unless it is forced", async () => {
  const scratch = new Scratch();
  const checkpoint = await recordChanges(
    scratch,
    new CheckpointStore({ directory: scratch.getPath("store") }),
  );
  scratch.writeFile("ws/modified", "another change");
  const { restored, conflicts } = await checkpoint.rollback();
  assert.deepEqual([restored, conflicts.map(({ reason }) => reason)], [false, ["changed"]]);
  await checkpoint.rollback({ force: true, paths: [scratch.getPath("ws/modified")] });
  assert.deepEqual(
    [scratch.readFile("ws/modified"), scratch.readFile("ws/created")],
    ["before", "new"],
  );
});

test("a change that the store cannot save is refused and reported", async () => {
  const scratch = new Scratch();
  scratch.writeFile("ws/large", "x".repeat(1 << 20));
  const store = new CheckpointStore({ directory: scratch.getPath("store"), maxSize: 100_000 });
  await using recording = await store.begin(scratch.workspace);
  const guard = scratch.createSandbox().withCheckpoint(recording).guard();
  await assert.rejects(guard.writeFile("large", ""));
  assert.deepEqual([recording.failure?.count, scratch.readFile("ws/large").length], [1, 1 << 20]);
});
