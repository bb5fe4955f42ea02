//! Network rules. Each test runs in a network namespace of its own, with mock servers and no
//! interface but `lo`.

mod clients;
mod confinement;
mod diagnostics;
mod fixture;
mod hosts;
mod learn;
mod library;
mod mocks;
mod proxy;
mod rules;
mod servers;
mod streams;
