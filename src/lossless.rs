//! Lossless serde for OS strings, for use in `#[serde(with = "lossless")]`.
//!
//! A human-readable format gets a string, or `{"hex": …}` if the value is not UTF-8. A binary
//! format gets the bytes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::ser::SerializeMap;

pub(crate) struct Text<'a>(pub &'a OsStr);

impl serde::Serialize for Text<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return serializer.serialize_bytes(self.0.as_bytes());
        }
        if let Some(text) = self.0.to_str() {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("hex", &hex::encode(self.0.as_bytes()))?;
        map.end()
    }
}

pub(crate) fn serialize<S: serde::Serializer>(
    text: &impl AsRef<OsStr>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&Text(text.as_ref()), serializer)
}

#[cfg_attr(not(feature = "landlock"), expect(dead_code))]
pub(crate) fn optional<S: serde::Serializer>(
    text: &Option<impl AsRef<OsStr>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&text.as_ref().map(|text| Text(text.as_ref())), serializer)
}

pub(crate) fn deserialize<'de, D: serde::Deserializer<'de>, T: From<std::ffi::OsString>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let bytes: &[u8] = serde::Deserialize::deserialize(deserializer)?;
    Ok(OsStr::from_bytes(bytes).to_owned().into())
}

/// The same for a binary format and a field that contains paths, such as a `Vec<PathBuf>`.
pub(crate) mod nested {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};
    use std::sync::Arc;

    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// A type whose own serde form is lossy or absent.
    pub(crate) trait Lossless {
        type Encoded: Serialize + DeserializeOwned;
        fn encode(&self) -> Self::Encoded;
        fn decode(encoded: Self::Encoded) -> Self;
    }

    pub(crate) fn serialize<S: Serializer>(
        value: &impl Lossless,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        value.encode().serialize(serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: Lossless>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        T::Encoded::deserialize(deserializer).map(T::decode)
    }

    impl Lossless for PathBuf {
        type Encoded = OsString;

        fn encode(&self) -> Self::Encoded {
            self.into()
        }

        fn decode(encoded: Self::Encoded) -> Self {
            encoded.into()
        }
    }

    impl Lossless for Arc<Path> {
        type Encoded = OsString;

        fn encode(&self) -> Self::Encoded {
            self.as_os_str().into()
        }

        fn decode(encoded: Self::Encoded) -> Self {
            Path::new(&encoded).into()
        }
    }

    impl Lossless for (PathBuf, PathBuf) {
        type Encoded = (OsString, OsString);

        fn encode(&self) -> Self::Encoded {
            (self.0.encode(), self.1.encode())
        }

        fn decode(encoded: Self::Encoded) -> Self {
            (encoded.0.into(), encoded.1.into())
        }
    }

    impl<A: Copy + Serialize + DeserializeOwned, B: Copy + Serialize + DeserializeOwned> Lossless
        for (A, B, PathBuf)
    {
        type Encoded = (A, B, OsString);

        fn encode(&self) -> Self::Encoded {
            (self.0, self.1, self.2.encode())
        }

        fn decode(encoded: Self::Encoded) -> Self {
            (encoded.0, encoded.1, encoded.2.into())
        }
    }

    impl<T: Lossless> Lossless for Option<T> {
        type Encoded = Option<T::Encoded>;

        fn encode(&self) -> Self::Encoded {
            self.as_ref().map(T::encode)
        }

        fn decode(encoded: Self::Encoded) -> Self {
            encoded.map(T::decode)
        }
    }

    impl<T: Lossless> Lossless for Vec<T> {
        type Encoded = Vec<T::Encoded>;

        fn encode(&self) -> Self::Encoded {
            self.iter().map(T::encode).collect()
        }

        fn decode(encoded: Self::Encoded) -> Self {
            encoded.into_iter().map(T::decode).collect()
        }
    }

    impl<T: Lossless> Lossless for [T; 3] {
        type Encoded = [T::Encoded; 3];

        fn encode(&self) -> Self::Encoded {
            self.each_ref().map(T::encode)
        }

        fn decode(encoded: Self::Encoded) -> Self {
            encoded.map(T::decode)
        }
    }
}
