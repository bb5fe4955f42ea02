// The arguments that `run`, `spawn` and `wrap` share.

import { isMainThread } from "node:worker_threads";
import { PolicyError } from "./errors.ts";
import {
  type PathLike,
  rejectUnknownOptions,
  requireObject,
  toJsonValue,
  toSeconds,
} from "./json.ts";

export type Arguments = readonly (string | Buffer)[];
export type Environment = Readonly<Record<string, string | Buffer | undefined>>;

export interface CommandOptions {
  /** The working directory, which this does not grant. The default is the policy's `cwd`. */
  cwd?: PathLike | undefined;
  /** The command's `argv[0]`, in place of `command`. */
  argv0?: string | undefined;
  /** The whole environment, in place of the variables that the policy passes. */
  env?: Environment | undefined;
  /** Variables to add to the environment. A value of `undefined` removes one. */
  extraEnv?: Environment | undefined;
  /** Runs `command` as a script of `/bin/sh`, or of the given shell. There can be no `args`. */
  shell?: boolean | string | undefined;
  /** Milliseconds after which every process in the jail is killed. 0 is no timeout. */
  timeout?: number | undefined;
  /** Bytes of memory for the whole jail. */
  maxMemory?: number | undefined;
  /** Bytes of address space for each process. */
  maxAddressSpace?: number | undefined;
  /** Milliseconds of CPU time for each process, rounded up to seconds. */
  maxCpu?: number | undefined;
  /** Concurrent processes and threads in the jail. */
  maxProcesses?: number | undefined;
  /** Bytes in each file that the command writes. */
  maxFileSize?: number | undefined;
}

/** Resolves the optional `args` parameter of `(command, args?, options?)`. */
export function splitParameters<Options extends CommandOptions>(
  argsOrOptions: Arguments | Options | undefined,
  options: Options | undefined,
  extraArguments: unknown[],
): [Arguments, Partial<Options>] {
  if (extraArguments.length > 0) throw new PolicyError("no argument can follow `options`");
  if (argsOrOptions == null || Array.isArray(argsOrOptions)) {
    return [(argsOrOptions ?? []) as Arguments, requireObject(options)];
  }
  if (typeof argsOrOptions !== "object" || options !== undefined) {
    throw new PolicyError("`args` must be an array");
  }
  return [[], requireObject(argsOrOptions as Options)];
}

/** Returns the JSON of a `CommandRequest`. The addon rejects an unknown key in `options`. */
export function encodeCommand(command: PathLike, args: Arguments, options: CommandOptions): string {
  if (isMainThread && Object.keys(options).length === 0) return encodeRequest(command, args);
  const { argv0, env, extraEnv, shell, timeout, maxCpu, ...otherOptions } = options;
  for (const [key, value] of Object.entries(otherOptions)) {
    // The addon accepts these keys, with a meaning or a unit that is not part of this API.
    if (/^clearEnv$|[_-]/.test(key)) rejectUnknownOptions({ [key]: value });
  }
  if (shell && args.length > 0) {
    throw new PolicyError("`args` cannot be used with `shell`, because they would not be quoted");
  }
  const program = shell === true ? "/bin/sh" : shell || command;
  const settings = {
    argv0,
    // A worker's `process.env` is a copy that the addon cannot read.
    callerEnv: isMainThread ? undefined : Object.entries(process.env),
    options: {
      ...otherOptions,
      clearEnv: env != null,
      env: Object.entries({ ...requireObject(env, "env"), ...requireObject(extraEnv, "extraEnv") }),
      timeout: timeout === 0 ? undefined : toSeconds(timeout),
      maxCpu: toSeconds(maxCpu),
    },
  };
  return encodeRequest(program, shell ? ["-c", command] : args, settings);
}

function encodeRequest(program: PathLike, args: readonly unknown[], settings?: object): string {
  const request = [
    toJsonValue(program, "program"),
    toJsonValue(args, "args"),
    toJsonValue(settings),
  ];
  return JSON.stringify(request);
}
