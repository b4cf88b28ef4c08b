//! Reading `spark-defaults.conf`.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use encoding_rs::UTF_8;
use java_properties::{LineContent, PropertiesIter};

use super::{Settings, SettingsError, SettingsErrorKind};
use crate::MIB;

impl Settings {
    /// The size of the largest file that [`from_file`](Self::from_file) reads.
    pub const MAX_FILE_BYTES: u64 = MIB;

    /// Reads a `spark-defaults.conf`: a Java properties file, in UTF-8.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or is larger than [`MAX_FILE_BYTES`](Self::MAX_FILE_BYTES).
    /// Values are checked later, when a manager is planned or built.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, SettingsError> {
        let path = path.as_ref();
        read(path.into()).map_err(|error| {
            let message = format!("cannot read the settings in {}: {error}", path.display());
            SettingsError::new(SettingsErrorKind::File, message)
        })
    }
}

fn read(path: Arc<Path>) -> Result<Settings, Box<dyn Error>> {
    let mut bytes = Vec::new();
    File::open(&path)?.take(Settings::MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > Settings::MAX_FILE_BYTES {
        let limit = Settings::MAX_FILE_BYTES / MIB;
        return Err(format!("it is over the limit of {limit} MiB; keep its memory keys").into());
    }

    // The parser rejects any `\u` that is not an escape, such as the one in `C:\users`. No value
    // that we read needs one. Spaces pasted from a web page are often of the non-breaking kind.
    let text = UTF_8.decode(&bytes).0.replace("\\u", "\\U").replace(['\u{a0}', '\u{feff}'], " ");
    // The parser drops a last line that ends in a backslash, unless a line end follows.
    let text = text.as_bytes().chain(&b"\n"[..]);

    let mut settings = Settings::new();
    for line in PropertiesIter::new_with_encoding(text, UTF_8) {
        let line = line?;
        if let LineContent::KVPair(name, value) = line.content() {
            settings.record(name, value, Some((path.clone(), line.line_number())));
        }
    }
    Ok(settings)
}
