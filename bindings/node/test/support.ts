import { execFile } from "node:child_process";
import * as fs from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";
import {
  type Arm,
  type JournalRecord,
  type PolicyOptions,
  readJournal,
  Sandbox,
  type SandboxOptions,
} from "pinfold";

export const ARMS: Arm[] = ["bwrap", "native", "landlock"];
export const SECRET = "dummy-secret";
export const PACKAGE_DIRECTORY = dirname(
  new URL(import.meta.resolve("pinfold/package.json")).pathname,
);

const WAIT_TIMEOUT = 60_000;

/** A new directory with `ws/`, `home/` and `outside/secret`. */
export class Scratch {
  readonly root = fs.mkdtempSync(join(homedir(), "scratch-"));
  readonly workspace = this.getPath("ws");

  constructor() {
    fs.mkdirSync(this.workspace);
    // Lets a module in this directory import the package.
    fs.symlinkSync(dirname(PACKAGE_DIRECTORY), this.getPath("node_modules"));
    fs.mkdirSync(this.getPath("home"));
    this.writeFile("outside/secret", SECRET);
  }

  getPath(name: string): string {
    return join(this.root, name);
  }

  createParent(name: string): string {
    fs.mkdirSync(dirname(this.getPath(name)), { recursive: true });
    return this.getPath(name);
  }

  writeFile(name: string, contents: string): void {
    fs.writeFileSync(this.createParent(name), contents);
  }

  readFile(name: string): string {
    return fs.readFileSync(this.getPath(name), "utf8");
  }

  createSandbox(policy: PolicyOptions = { write: "." }, options: SandboxOptions = {}): Sandbox {
    const anchors = { cwd: this.workspace, home: this.getPath("home") };
    return new Sandbox({ ...anchors, ...policy }, { onWarning: () => {}, ...options });
  }

  /** Runs an ES module in another Node.js process, in `ws/`. */
  runModule(source: string): Promise<{ stdout: string; stderr: string }> {
    this.writeFile("main.mjs", source);
    const options = { cwd: this.workspace, timeout: WAIT_TIMEOUT };
    return promisify(execFile)(process.execPath, [this.getPath("main.mjs")], options);
  }
}

export function loadJournal(path: string): Promise<JournalRecord[]> {
  return Array.fromAsync(readJournal(path));
}

export async function waitUntil(description: string, isMet: () => boolean): Promise<void> {
  const deadline = Date.now() + WAIT_TIMEOUT;
  while (!isMet()) {
    if (Date.now() > deadline) throw new Error(`timed out waiting until ${description}`);
    await setTimeout(5);
  }
}

/** Returns a file's contents, or nothing if its process or thread has exited. */
function readProcFile(path: string): string {
  try {
    return fs.readFileSync(path, "utf8");
  } catch {
    return "";
  }
}

/** Returns the pids of this process's children, including zombies. */
export function listChildren(): string[] {
  const tasks = fs.readdirSync("/proc/self/task");
  return tasks.flatMap(
    (task) => readProcFile(`/proc/self/task/${task}/children`).match(/\d+/g) ?? [],
  );
}

export function countDescriptors(): number {
  return fs.readdirSync("/proc/self/fd").length;
}

let sleeperCount = 0;

/** A script that starts a detached `sleep` and then sleeps itself. The host can count the two. */
export class Sleepers {
  readonly #duration = `600.${process.pid}0${++sleeperCount}`;
  readonly script = `setsid sleep ${this.#duration} >/dev/null 2>&1 & exec sleep ${this.#duration}`;

  countProcesses(): number {
    const pids = fs.readdirSync("/proc").filter((name) => /^\d+$/.test(name));
    const commandLine = `sleep\0${this.#duration}\0`;
    return pids.filter((pid) => readProcFile(`/proc/${pid}/cmdline`) === commandLine).length;
  }

  waitForCount(count: number): Promise<void> {
    return waitUntil(`${count} processes sleep`, () => this.countProcesses() === count);
  }
}
