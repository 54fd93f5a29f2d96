//! A store with a file for each key.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

use crate::base::error::{Error, ErrorKind};
use crate::team::bootstrap::store::Store;

/// Lets ranks meet in a folder that all of them see, on a file system that has locks.
///
/// Groups that form at the same time each need their own folder. One that an earlier job has used
/// is fine. Only this user can read the files, which hold the keys to the ranks' memory.
#[derive(Clone, Debug)]
pub struct FileStore {
    folder: PathBuf,
}

impl FileStore {
    /// Makes the folder if it is not there.
    pub fn open(folder: impl Into<PathBuf>) -> Result<Self, Error> {
        let folder = folder.into();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).map_err(|error| {
            let advice = "Name a folder that every rank can write to.";
            Error::new(ErrorKind::System, format!("cannot make {folder:?}: {error}. {advice}"))
        })?;
        Ok(Self { folder })
    }

    /// Taking the lock also has a network file system drop what it has cached of the file.
    fn locked<T>(&self, key: &str, work: impl FnOnce(File) -> io::Result<T>) -> Result<T, String> {
        let path = self.folder.join(key.replace('%', "%25").replace('/', "%2F"));
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(&path);
        let done = file.and_then(|file| file.lock().and_then(|()| work(file)));
        done.map_err(|error| format!("{path:?}: {error}"))
    }
}

/// The first byte of a file whose key is set. Asking for a key makes its file too, because a
/// network file system would remember for a while that it is missing.
const IS_SET: u8 = 1;

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.locked(key, |mut file| {
            file.set_len(0)?;
            file.write_all(&[&[IS_SET], value].concat())
        })
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.locked(key, |mut file| {
            if file.seek(SeekFrom::End(0))? == 0 {
                file.write_all(&[IS_SET])?;
            }
            file.write_all(value)
        })
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        self.locked(key, |mut file| {
            let mut content = Vec::new();
            file.read_to_end(&mut content)?;
            Ok(content.strip_prefix(&[IS_SET]).map(<[u8]>::to_vec))
        })
    }
}
