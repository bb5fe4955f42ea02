import { type CheckpointStore, getStoreHandle } from "./checkpoint.ts";
import { type Arguments, type CommandOptions, encodeCommand } from "./command.ts";
import { getSignalName, type KillCause, type Signal } from "./jail.ts";
import { encodeJson, type PathLike, toBytes } from "./json.ts";
import { addon, decodeReply, type Handle } from "./native.ts";

export interface WrapOptions extends CommandOptions {
  /** The descriptor of the spawned process to which it writes the `RunStatus`. */
  statusFd?: number | undefined;
  /** The file to which it writes the `RunStatus`. The command cannot change it. */
  statusFile?: PathLike | undefined;
  /** Descriptors of the spawned process that the command inherits, beside the standard streams. */
  passFds?: readonly number[] | undefined;
  /** Starts the command in the working directory of the spawned process. */
  inheritCwd?: boolean | undefined;
  /** Records each run as a new checkpoint, whose id is in the `RunStatus`. */
  checkpoint?: CheckpointStore | undefined;
}

/** The arguments of `child_process.spawn(command, args, { env })`. */
export interface WrappedCommand {
  command: string;
  args: string[];
  /** `process.env` and `requiredEnv`. The policy selects from it what the jail receives. */
  env: NodeJS.ProcessEnv;
  /** The variables to add to any other environment. No variable's value is in `args`. */
  requiredEnv: Record<string, string>;
}

/** How a wrapped command ended. */
export interface RunStatus {
  outcome: "exited" | "signaled" | "timed_out" | "refused" | "failed";
  /** The command's exit code. It is never one of pinfold's own. */
  code: number | null;
  signal: Signal | null;
  killCause: KillCause | null;
  /** Set if the outcome is `refused` or `failed`. */
  error: { kind: string; message: string; hints: string[] } | null;
  warnings: string[];
  /** The id of the run's checkpoint. */
  checkpoint: string | null;
}

export async function wrapCommand(
  sandbox: Handle,
  program: PathLike,
  programArgs: Arguments,
  options: WrapOptions,
): Promise<WrappedCommand> {
  const { statusFd, statusFile, passFds, inheritCwd, checkpoint, ...rest } = options;
  const reply = await addon.wrapCommand(
    sandbox,
    encodeCommand(program, programArgs, rest),
    encodeJson({ statusFd, statusFile, passFds, inheritCwd }),
    checkpoint && getStoreHandle(checkpoint),
  );
  const { argv, env } = decodeReply<{ argv: [string, ...string[]]; env: [string, string][] }>(
    reply,
  );
  const [[command, ...args], requiredEnv] = [argv, Object.fromEntries(env)];
  return { command, args, env: { ...process.env, ...requiredEnv }, requiredEnv };
}

/** Parses what a wrapped command wrote to `statusFd` or `statusFile`. Throws if it is incomplete. */
export function parseRunStatus(json: string | ArrayBufferView): RunStatus {
  const status = decodeReply<RunStatus>(addon.parseRunStatus(toBytes(json)));
  return { ...status, signal: getSignalName(status.signal) };
}
