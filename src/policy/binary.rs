//! The lossless binary forms of a policy and of its frozen grants.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::grants::FrozenPolicy;
use super::{Entry, Grants, Net, Policy, Profile};
use crate::encoding::{decode, encode};
use crate::error::Result;
use crate::lossless;

/// Every field of a [`Policy`], whose own serde form is that of the policy file.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Policy")]
struct PolicyFields {
    entries: Vec<Entry>,
    profiles: Vec<Profile>,
    net: Option<Net>,
    no_system: bool,
    portable_names: bool,
    private_home: bool,
    unrestricted: bool,
    #[serde(with = "lossless::nested")]
    files: Vec<PathBuf>,
    #[serde(with = "lossless::nested")]
    outer: Vec<Policy>,
    #[serde(with = "lossless::nested")]
    cwd: Option<PathBuf>,
    #[serde(with = "lossless::nested")]
    home: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PolicyRecord(#[serde(with = "PolicyFields")] Policy);

impl lossless::nested::Lossless for Policy {
    type Encoded = PolicyRecord;

    fn encode(&self) -> PolicyRecord {
        PolicyRecord(self.clone())
    }

    fn decode(record: PolicyRecord) -> Policy {
        record.0
    }
}

impl Policy {
    /// Encodes this policy for another process with the same version of pinfold. Unlike
    /// [`to_toml`](Policy::to_toml), it keeps [`cwd`](Policy::cwd), [`home`](Policy::home), paths
    /// that are not Unicode, and the protection of the files that the policy was read from.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode("policy", &PolicyRecord(self.clone()))
    }

    /// Decodes the result of [`to_bytes`](Policy::to_bytes).
    ///
    /// # Errors
    ///
    /// [`Error::Policy`](crate::Error::Policy) if `bytes` is corrupt or from another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Policy> {
        Ok(decode::<PolicyRecord>("policy", bytes)?.0)
    }
}

impl Grants {
    /// Encodes these grants for another process on this host, with the same version of pinfold.
    /// No path is resolved again when they are decoded. The result contains the values that the
    /// policy gives to environment variables.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode("grants", &(self.encode_rules(), self.encode_variables()))
    }

    /// Decodes the result of [`to_bytes`](Grants::to_bytes). `bytes` must be as trusted as the
    /// policy itself.
    ///
    /// # Errors
    ///
    /// [`Error::Policy`](crate::Error::Policy) if `bytes` is corrupt or from another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Grants> {
        let (rules, variables): (Vec<u8>, Vec<u8>) = decode("grants", bytes)?;
        Grants::decode_parts(&rules, &variables)
    }

    /// Encodes everything but the `env` entries, whose values may be secrets.
    pub(crate) fn encode_rules(&self) -> Vec<u8> {
        encode("rules", &*self.0)
    }

    pub(crate) fn encode_variables(&self) -> Vec<u8> {
        encode("variables", &self.0.variables)
    }

    /// Whether an `env` entry of any layer has a value.
    pub(crate) fn has_variable_values(&self) -> bool {
        self.0.variables.has_values()
    }

    pub(crate) fn decode_parts(rules: &[u8], variables: &[u8]) -> Result<Grants> {
        let variables = decode("variables", variables)?;
        Ok(Grants(Arc::new(FrozenPolicy { variables, ..decode("rules", rules)? })))
    }
}
