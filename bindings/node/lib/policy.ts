import { PolicyError } from "./errors.ts";
import { encodeJson, type PathLike } from "./json.ts";
import { addon, checkReply, decodeReply, type Handle, type Reply } from "./native.ts";

export type Access = "read" | "write" | "exec" | "connect" | "device";
export type Profile = "git" | "rust" | "python" | "node" | "go" | "java";

type OneOrMany<T> = T | readonly T[] | undefined;

/** The keys of a policy file, in camel case. A path can use `~`, variables and patterns. */
export interface PolicyOptions {
  /** Grants reading and listing, and also executing unless the policy has an `exec` list. */
  read?: OneOrMany<PathLike>;
  /** Grants what `read` does, and creating, changing, renaming and deleting. */
  write?: OneOrMany<PathLike>;
  /** The only programs that can be executed. */
  exec?: OneOrMany<PathLike>;
  /** Grants connecting to unix sockets. */
  connect?: OneOrMany<PathLike>;
  /** Grants the use of device nodes. */
  device?: OneOrMany<PathLike>;
  /** Denies all access, whatever is granted. */
  deny?: OneOrMany<PathLike>;
  /** Denies every change, whatever is granted. */
  denyWrite?: OneOrMany<PathLike>;
  /** Like `deny`, but an existing file reads as empty. */
  redact?: OneOrMany<PathLike>;
  /** Exempts paths from this layer's `deny`, `denyWrite` and `redact`. */
  except?: OneOrMany<PathLike>;
  /** The network is off by default, and filtered if the policy has a network rule. */
  net?: "off" | "on" | "filtered" | undefined;
  /** Allows TCP connections, as in `example.com`, `*.example.com:8443` or `localhost:5432`. */
  allowHost?: OneOrMany<string>;
  /** Denies connections, whatever is allowed. */
  denyHost?: OneOrMany<string>;
  /** Forwards a port of the host's loopback to the jail: `PORT` or `"HOST_PORT:JAIL_PORT"`. */
  publish?: OneOrMany<string | number>;
  /** Adds the built-in policy for a toolchain. */
  profile?: OneOrMany<Profile>;
  /** Passes the variables that match `NAME` or `PREFIX_*`, or sets `NAME=VALUE`. */
  env?: OneOrMany<string | Buffer>;
  /** Sets `HOME` to a writable directory that persists between runs. */
  privateHome?: boolean | undefined;
  /** Whether to grant the baseline that ordinary programs need. The default is true. */
  system?: boolean | undefined;
  /** Makes the guard refuse DOS device names. */
  portableNames?: boolean | undefined;
  /** Makes this layer allow whatever the other layers allow, except for its own denies. */
  unrestricted?: boolean | undefined;
  /** The enclosing layers, innermost first. An access must be allowed by every layer. */
  within?: OneOrMany<PolicyOptions>;
  /** Where relative paths start. The default is `process.cwd()` when the sandbox is created. */
  cwd?: PathLike | undefined;
  /** The value of `~`. */
  home?: PathLike | undefined;
}

/** Returns the Rust policy of a `Policy` or of its options. */
export let getPolicyHandle: (policy: Policy | PolicyOptions) => Handle;

function rejectCopy(): never {
  throw new PolicyError(
    "a Policy cannot be spread, cloned or serialized: use its `merge` or `toToml`, or its options",
  );
}

/** An immutable description of what a command may access. */
export class Policy {
  #handle: Handle;

  static {
    getPolicyHandle = (policy) => (policy instanceof Policy ? policy : new Policy(policy)).#handle;
  }

  constructor(options: PolicyOptions = {}) {
    this.#handle = checkReply(addon.createPolicy(encodeJson(options))).handle;
    // A copy has no private field, so it would be taken for options with no deny.
    Object.defineProperty(this, "entries", { enumerable: true, get: rejectCopy });
  }

  static #fromReply(reply: Reply): Policy {
    const policy = new Policy();
    policy.#handle = checkReply(reply).handle;
    return policy;
  }

  /** Reads a policy file. Commands that run under the policy cannot modify that file. */
  static async fromFile(path: PathLike): Promise<Policy> {
    return Policy.#fromReply(await addon.readPolicy(encodeJson(path)));
  }

  /** Parses the text of a policy file. */
  static fromToml(text: string): Policy {
    return Policy.#fromReply(addon.parsePolicy(text));
  }

  /** Returns the text of a policy file, which has no key for `cwd` and `home`. */
  toToml(): string {
    return decodeReply(addon.formatPolicy(this.#handle));
  }

  /** Returns a policy with the entries of both. */
  merge(other: Policy | PolicyOptions): Policy {
    return Policy.#fromReply(addon.mergePolicies(this.#handle, getPolicyHandle(other)));
  }

  /** Returns a policy that allows only what both this one and `outer` allow. */
  within(outer: Policy | PolicyOptions): Policy {
    return Policy.#fromReply(addon.nestPolicies(this.#handle, getPolicyHandle(outer)));
  }
}
