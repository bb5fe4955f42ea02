// Runs `fixtures/*.toml`, whose format is described in `fixtures/README.md`.

import assert from "node:assert/strict";
import * as fs from "node:fs";
import { isAbsolute, join } from "node:path";
import { test } from "node:test";
import { type Arm, type JournalRecord, PinfoldError, type PolicyOptions } from "pinfold";
import { parse } from "smol-toml";
import { ARMS, loadJournal, Scratch } from "./support.ts";

type FileNode = string | { link?: string; copy?: string; exists?: boolean };

interface FileEvent {
  event: string;
  access: string;
  judged: string;
  resolved?: string | undefined;
}

interface Run {
  policy: PolicyOptions;
  within?: PolicyOptions[];
  script: string;
  verdict: "admitted" | "refused";
  stdout?: string;
  says?: string[];
  events: FileEvent[];
  after?: Record<string, FileNode>;
}

interface Fixture {
  home?: string;
  tree?: Record<string, FileNode>;
  run: Run[];
}

function createNode(path: string, node: FileNode): void {
  if (typeof node === "string") fs.writeFileSync(path, node);
  else if (node.link) fs.symlinkSync(node.link, path);
  else if (node.copy) fs.copyFileSync(node.copy, path);
  else fs.mkdirSync(path, { recursive: true });
}

function assertNodeMatches(path: string, node: FileNode): void {
  if (typeof node === "string") assert.equal(fs.readFileSync(path, "utf8"), node);
  else if (node.link) assert.equal(fs.readlinkSync(path), node.link);
  else if (node.copy) assert.deepEqual(fs.readFileSync(path), fs.readFileSync(node.copy));
  else assert.equal(fs.lstatSync(path, { throwIfNoEntry: false }) !== undefined, node.exists, path);
}

function formatEvents(events: FileEvent[]): string[] {
  return events
    .map(({ event, access, judged, resolved }) => [event, access, judged, resolved].join(" "))
    .sort();
}

function collectFileEvents(records: JournalRecord[], root: string): FileEvent[] {
  const makeRelative = (path: string) => (path === root ? "" : path.replace(`${root}/`, ""));
  const events = records.filter(({ event }) => event.startsWith("fs.") && event !== "fs.denied");
  return (events as unknown as FileEvent[]).map((event) => ({
    ...event,
    judged: makeRelative(event.judged),
    resolved: event.resolved && makeRelative(event.resolved),
  }));
}

/** Executes and verifies `run`. Returns its `fs.*` events, including those of the baseline. */
async function runJailed(
  fixture: Fixture,
  run: Run,
  arm: Arm,
  scratch: Scratch,
): Promise<string[]> {
  const journal = scratch.getPath("journal.jsonl");
  const policy = {
    ...run.policy,
    within: run.within,
    home: scratch.getPath(fixture.home ?? "home"),
  };
  let messages = "";
  const onWarning = ({ text }: { text: string }) => {
    messages += text;
  };
  await using sandbox = scratch.createSandbox(policy, {
    arm,
    journal,
    journalSync: false,
    onWarning,
  });
  const result = sandbox.run("sh", ["-c", run.script]);
  if (run.verdict === "admitted") {
    const { status, stdout, stderr } = await result;
    assert.deepEqual({ status, stdout }, { status: 0, stdout: run.stdout ?? "" }, stderr);
    messages += stderr;
  } else {
    const error = await result.catch((error: unknown) => error);
    assert.ok(error instanceof PinfoldError);
    messages += error.message;
  }
  for (const text of run.says ?? []) {
    // The hint `--read PATH` is `read: ["PATH"]` in JavaScript.
    const expected = text.replace(/^--([a-z]+)$/, "$1: [");
    assert.ok(messages.includes(expected), `${expected} is not in: ${messages}`);
  }

  const records = await loadJournal(journal);
  fs.rmSync(journal);
  const outcomes = records
    .map(({ event }) => event)
    .filter((name) => /^(exec|run.refused)$/.test(name));
  assert.deepEqual(outcomes, [run.verdict === "admitted" ? "exec" : "run.refused"]);
  for (const pin of records.filter(({ event }) => event === "fs.pinned")) {
    // The command may have removed what was pinned.
    const host = fs.lstatSync(pin.judged as string, { bigint: true, throwIfNoEntry: false });
    if (host) assert.deepEqual([pin.dev, pin.ino], [`${host.dev}`, `${host.ino}`]);
  }
  for (const [name, node] of Object.entries(run.after ?? {})) {
    assertNodeMatches(scratch.getPath(name), node);
  }
  const events = collectFileEvents(records, scratch.root);
  const scratchEvents = events.filter(({ judged }) => !isAbsolute(judged));
  assert.deepEqual(formatEvents(scratchEvents), formatEvents(run.events));
  return formatEvents(events);
}

const directory = join(import.meta.dirname, "../fixtures");
const fileNames = fs.readdirSync(directory).filter((name) => name.endsWith(".toml"));
assert.notEqual(fileNames.length, 0);

for (const fileName of fileNames) {
  test(`fixture ${fileName} gives the same result on every arm`, async () => {
    const fixture = parse(fs.readFileSync(join(directory, fileName), "utf8")) as unknown as Fixture;
    let firstArmEvents: string[][] | undefined;
    for (const arm of ARMS) {
      const scratch = new Scratch();
      for (const [name, node] of Object.entries(fixture.tree ?? {})) {
        createNode(scratch.createParent(name), node);
      }
      const events = [];
      for (const run of fixture.run) events.push(await runJailed(fixture, run, arm, scratch));
      firstArmEvents ??= events;
      assert.deepEqual(events, firstArmEvents, arm);
    }
  });
}
