import { getRecordingHandle, type Recording } from "./checkpoint.ts";
import { type Arguments, splitParameters } from "./command.ts";
import type {
  AccessVerdict,
  Arm,
  ConnectionVerdict,
  Diagnosis,
  Guarantee,
  Report,
  Warning,
} from "./diagnostics.ts";
import { PolicyError } from "./errors.ts";
import { Guard } from "./guard.ts";
import type { SandboxContext } from "./jail.ts";
import { encodeJson, type PathLike, requireObject } from "./json.ts";
import { addon, checkReply, decodeReply, nativeDirectory, type Reply } from "./native.ts";
import { type Access, getPolicyHandle, type Policy, type PolicyOptions } from "./policy.ts";
import { type RunOptions, type RunResult, runCommand } from "./run.ts";
import { JailedProcess, type PipedProcess, type SpawnOptions } from "./spawn.ts";
import { type WrapOptions, type WrappedCommand, wrapCommand } from "./wrap.ts";

export interface SandboxOptions {
  /** A file that records every dispatch and every access of a guard. It is denied to both. */
  journal?: PathLike | undefined;
  /** Whether the journal is synced to the disk before each command. The default is true. */
  journalSync?: boolean | undefined;
  /** The default, `"auto"`, selects the first arm that enforces the policy. */
  arm?: Arm | "auto" | undefined;
  /** Guarantees to run without. */
  allowMissing?: readonly Guarantee[] | undefined;
  /** Whether the broker emulates resources, such as ptys on `landlock`. The default is true. */
  emulation?: boolean | undefined;
  /** The bubblewrap executable, in place of the installed one. */
  bwrap?: PathLike | undefined;
  /** The number of idle stages to keep, which makes a dispatch faster. */
  spares?: number | undefined;
  /** The default passes each distinct warning to `process.emitWarning`. */
  onWarning?: ((warning: Warning) => void) | undefined;
}

type BufferRunOptions = RunOptions & { encoding: "buffer" };
type TextRunOptions = RunOptions & { encoding?: BufferEncoding | undefined };
type PipedSpawnOptions = SpawnOptions & { stdio?: "pipe" | undefined };
type WarningHandler = SandboxContext["onWarning"];

const MAX_REMEMBERED_WARNINGS = 1000;

/** Passes an existing Rust sandbox to the constructor. */
class SandboxSource {
  readonly context: SandboxContext;

  constructor(reply: Reply, onWarning: WarningHandler) {
    this.context = { handle: checkReply(reply).handle, onWarning };
  }
}

/** Runs commands under a policy. Create it once: the grants are judged again for every command. */
export class Sandbox {
  readonly #context: SandboxContext;

  /** Resolves the policy's anchors and profiles, and opens the journal, synchronously. */
  constructor(policy: Policy | PolicyOptions = {}, options: SandboxOptions = {}) {
    if (policy instanceof SandboxSource) {
      this.#context = policy.context;
      return;
    }
    const [json, onWarning] = splitOptions(options);
    const reply = addon.createSandboxSync(getPolicyHandle(policy), json, nativeDirectory);
    this.#context = new SandboxSource(reply, onWarning).context;
  }

  /** Like the constructor, but without blocking the event loop. */
  static async create(
    policy: Policy | PolicyOptions = {},
    options: SandboxOptions = {},
  ): Promise<Sandbox> {
    const [json, onWarning] = splitOptions(options);
    const reply = await addon.createSandbox(getPolicyHandle(policy), json, nativeDirectory);
    return Sandbox.#fromReply(reply, onWarning);
  }

  static #fromReply(reply: Reply, onWarning: WarningHandler): Sandbox {
    return new Sandbox(new SandboxSource(reply, onWarning) as PolicyOptions);
  }

  /** Returns a sandbox with another policy, which shares this one's options, journal and spares. */
  async withPolicy(policy: Policy | PolicyOptions): Promise<Sandbox> {
    const { handle, onWarning } = this.#context;
    return Sandbox.#fromReply(
      await addon.replacePolicy(handle, getPolicyHandle(policy)),
      onWarning,
    );
  }

  /** Returns a sandbox whose commands and guards record their changes in `recording`. */
  withCheckpoint(recording: Recording): Sandbox {
    const { handle, onWarning } = this.#context;
    return Sandbox.#fromReply(
      addon.attachRecording(handle, getRecordingHandle(recording)),
      onWarning,
    );
  }

  /**
   * Runs a command and captures its output. The promise settles when every process in the jail has
   * exited. A command that fails or times out is a result, and not an error.
   */
  run(command: PathLike, options?: TextRunOptions): Promise<RunResult>;
  run(command: PathLike, options: BufferRunOptions): Promise<RunResult<Buffer>>;
  run(command: PathLike, args: Arguments, options?: TextRunOptions): Promise<RunResult>;
  run(command: PathLike, args: Arguments, options: BufferRunOptions): Promise<RunResult<Buffer>>;
  run(command: PathLike, args: Arguments, options: RunOptions): Promise<RunResult<string | Buffer>>;
  run(
    command: PathLike,
    args?: Arguments | RunOptions,
    options?: RunOptions,
    ...extraArguments: unknown[]
  ): Promise<RunResult<string | Buffer>> {
    return runCommand(this.#context, command, args, options, extraArguments);
  }

  /** Starts a command, like `child_process.spawn`. */
  spawn(command: PathLike, options?: PipedSpawnOptions): PipedProcess;
  spawn(command: PathLike, options: SpawnOptions): JailedProcess;
  spawn(command: PathLike, args: Arguments, options?: PipedSpawnOptions): PipedProcess;
  spawn(command: PathLike, args: Arguments, options: SpawnOptions): JailedProcess;
  spawn(
    command: PathLike,
    args?: Arguments | SpawnOptions,
    options?: SpawnOptions,
    ...extraArguments: unknown[]
  ): JailedProcess {
    return new JailedProcess(
      this.#context,
      command,
      ...splitParameters(args, options, extraArguments),
    );
  }

  /** Returns a command line that runs `command` in a jail, for code that spawns it itself. */
  wrap(command: PathLike, options?: WrapOptions): Promise<WrappedCommand>;
  wrap(command: PathLike, args: Arguments, options?: WrapOptions): Promise<WrappedCommand>;
  async wrap(
    command: PathLike,
    args?: Arguments | WrapOptions,
    options?: WrapOptions,
    ...extraArguments: unknown[]
  ): Promise<WrappedCommand> {
    return await wrapCommand(
      this.#context.handle,
      command,
      ...splitParameters(args, options, extraArguments),
    );
  }

  /** Returns the guard for this process's own file access. Its first use runs the re-gate. */
  guard(): Guard {
    return new Guard(this.#context.handle);
  }

  /** Plans a jail without running a command or creating a file, like `pinfold check`. */
  async check(): Promise<Report> {
    return decodeReply(await addon.checkPolicy(this.#context.handle));
  }

  /** Returns the verdict that a command would get on `access` to `path`, like `pinfold why`. */
  async checkAccess(access: Access, path: PathLike): Promise<AccessVerdict> {
    return decodeReply(await addon.checkAccess(this.#context.handle, access, encodeJson(path)));
  }

  /** Returns the verdict on a connection to `HOST:PORT`, without making it. */
  async checkConnection(destination: string): Promise<ConnectionVerdict> {
    return decodeReply(await addon.checkConnection(this.#context.handle, destination));
  }

  /** Reports which guarantees this host provides, like `pinfold doctor`. */
  async doctor(): Promise<Diagnosis> {
    return decodeReply(await addon.diagnoseHost(this.#context.handle));
  }

  /**
   * Releases the journal, the spares and the guard before this object is garbage collected.
   * Running commands and derived sandboxes keep what they use.
   */
  async close(): Promise<void> {
    checkReply(await addon.closeHandle(this.#context.handle));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** Returns the JSON of the addon's options, and the handler for warnings. */
function splitOptions(options: SandboxOptions): [string, WarningHandler] {
  const { onWarning = createDefaultWarningHandler(), ...rest } = requireObject(options);
  if (typeof onWarning !== "function") throw new PolicyError("`onWarning` must be a function");
  return [encodeJson(rest), onWarning];
}

function createDefaultWarningHandler(): WarningHandler {
  const emittedTexts = new Set<string>();
  return ({ text }) => {
    if (emittedTexts.has(text)) return;
    if (emittedTexts.size < MAX_REMEMBERED_WARNINGS) emittedTexts.add(text);
    process.emitWarning(text, "PinfoldWarning");
  };
}
