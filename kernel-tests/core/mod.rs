//! The policy, the re-gate, the guard and the journal, which need no Cargo feature.

mod case_folding;
mod denies;
mod environment;
mod guard_operations;
mod hash_chain;
mod journal;
mod kernel_equivalence;
mod layers;
mod limits;
mod path_resolution;
mod patterns;
mod policy;
mod races;
mod regate;
mod serialization;
mod special_paths;
mod stored_formats;
