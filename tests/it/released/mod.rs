//! What a release stored and printed keeps working. `scripts/make-released-fixtures` recorded the files.
//!
//! When one of these tests fails, mend fatlink. Users have such files, so they are never made again.

mod files;
