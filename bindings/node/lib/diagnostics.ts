// The results of `check`, `doctor` and the `explain` option.

import type { OsString } from "./json.ts";
import type { Access, Profile } from "./policy.ts";

export type Arm = "bwrap" | "native" | "landlock";
export type Guarantee =
  "landlock" | "metadata" | "denies" | "sockets" | "signals" | "network" | "egress";

export interface Warning {
  message: string;
  hints: string[];
  /** The message, followed by the hints. */
  text: string;
  /** Whether it is about the policy, and not about the host. */
  isFinding: boolean;
}

/** What a dispatch would do. It has the keys of `pinfold check --json`, in camel case. */
export interface Report {
  /** The policy's digest. */
  policy: string;
  arm: Arm;
  landlockAbi: number;
  guarantees: Guarantee[];
  waived: Guarantee[];
  broker: string[];
  net: "off" | "on" | "filtered";
  networkRules: string[];
  profiles: Profile[];
  grants: { access: Access; path: OsString; from: string; made: boolean }[];
  denies: string[];
  mounts: { at: OsString; kind: string; source?: OsString }[];
  warnings: Warning[];
  /** The plan, as `pinfold check` prints it. */
  text: string;
}

export interface AccessVerdict {
  allowed: boolean;
  /** The real path. */
  path: OsString;
  /** The rule that allows the access, or the reason that it is refused. */
  rule: string;
  /** The grants that together would allow a refused access. */
  remedies: string[];
  /** Set if no command can run under the policy on this host. */
  warning: Warning | null;
}

export interface ConnectionVerdict {
  allowed: boolean;
  destination: string;
  rule: string;
}

export interface HostProblem {
  cause: string;
  cure: string;
}

/** The guarantees of each arm on this host. */
export interface Diagnosis {
  landlockAbi: number;
  /** The arm that `auto` selects. */
  auto: Arm | null;
  arms: {
    arm: Arm;
    unusable: HostProblem | null;
    guarantees: {
      guarantee: Guarantee;
      given: boolean;
      mechanism: string | null;
      missing: HostProblem | null;
    }[];
  }[];
  memoryLimit: { mechanism: string; cgroupUnusable: HostProblem | null };
  /** The report, as `pinfold doctor` prints it. */
  text: string;
}

/** The accesses that a command was denied. */
export interface Explanation {
  /** Each change to the policy that would allow a failed access. */
  remedies: { remedy: string; paths: OsString[] }[];
  /** Each rule that no grant can override. */
  rules: { rule: string; paths: OsString[] }[];
  deniedConnections: ConnectionVerdict[];
  text: string;
}
