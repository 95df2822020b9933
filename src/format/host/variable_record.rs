//! Reads and writes *variable records*, in which a device link tells later links how its device variables are used.
//!
//! Each record is the descriptor of an ELF note in the section [`SECTION`], and covers the images of one language. A
//! file may hold several, since a linker joins the notes of its inputs. docs/contributing/registration.md has the
//! layout.

use std::collections::{BTreeMap, BTreeSet};

use super::read;
use crate::base::{Cursor, Result};

pub(crate) const SECTION: &str = ".note.fatlink.variables";
/// The name of the notes' owner. With its NUL it is a multiple of [`NOTE_ALIGNMENT`] long.
pub(crate) const NOTE_NAME: &[u8] = b"fatlink\0";
/// The notes' type, which is the version of the record's layout and meaning.
pub(crate) const NOTE_TYPE: u32 = 1;
pub(crate) const NOTE_ALIGNMENT: usize = 4;
const CHECKSUM_SIZE: usize = 8;
/// The first byte of an item of [`VariableRecord::functions_with_state`].
const FUNCTION_WITH_STATE: u8 = 3;
/// The first byte of an item of [`VariableRecord::device_only`]. A [`KnownUse`] starts every other item.
const DEVICE_ONLY: u8 = 4;

/// Identifies an image by the names that it defines.
pub(crate) type ImageId = [u8; 8];

/// What is known of a variable. Each discriminant is the byte that a record stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KnownUse {
    /// The device code never writes the variable, but the host may.
    OnlyRead = 1,
    /// The variable is `const`.
    Constant = 2,
}

/// Whether the host code that was linked with the images reads or writes device variables through a runtime. Each
/// discriminant is the byte that a record stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostCalls {
    /// The link has not seen all the host code.
    Unknown = 0,
    Absent = 1,
    Present = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct VariableRecord<'a> {
    /// The images that the record is about.
    pub(crate) images: Vec<ImageId>,
    pub(crate) host_calls: HostCalls,
    /// The variables that the device code of none of those images writes. Any other variable may be written.
    pub(crate) unwritten: BTreeMap<&'a [u8], KnownUse>,
    /// For the CPU device, the functions that use a variable which may be written, each with one such variable. The
    /// images may not show this, since link-time optimisation drops a function that no kernel calls.
    pub(crate) functions_with_state: BTreeMap<&'a [u8], &'a [u8]>,
    /// The `inline` and template variables for which the host has no symbol. A linked file may not show this, since it
    /// may have an unrelated `static` variable of the same name.
    pub(crate) device_only: BTreeSet<&'a [u8]>,
}

impl<'a> VariableRecord<'a> {
    /// Returns a record that is about no image yet.
    pub(crate) fn new(host_calls: HostCalls) -> Self {
        Self {
            images: Vec::new(),
            host_calls,
            unwritten: BTreeMap::new(),
            functions_with_state: BTreeMap::new(),
            device_only: BTreeSet::new(),
        }
    }

    /// Returns the records in an ELF file. One that is damaged, or of another version, is left out.
    pub(crate) fn all_in(file: &'a [u8]) -> Vec<Self> {
        let sections = read::sections_named(file, |name| name == SECTION).unwrap_or_default();
        sections.into_iter().flat_map(|(_, notes)| Self::in_notes(notes)).collect()
    }

    /// Returns the valid records in the content of a section.
    pub(crate) fn in_notes(notes: &'a [u8]) -> Vec<Self> {
        let mut notes = Cursor::new(notes, "note");
        let mut records = Vec::new();
        while let Ok((name, note_type, descriptor)) = next_note(&mut notes) {
            if name == NOTE_NAME
                && note_type == NOTE_TYPE
                && let Some((content, stored_checksum)) = descriptor.split_last_chunk()
                && checksum(content) == *stored_checksum
            {
                records.extend(Self::parse(content));
            }
        }
        records
    }

    /// Reads a descriptor without its checksum.
    pub(crate) fn parse(content: &'a [u8]) -> Option<Self> {
        let mut fields = Cursor::new(content, "variable record");
        let stored = fields.u8().ok()?;
        let host_calls = [HostCalls::Unknown, HostCalls::Absent, HostCalls::Present]
            .into_iter()
            .find(|&calls| calls as u8 == stored)?;
        let images = (0..fields.u32().ok()?).map(|_| fields.array().ok()).collect::<Option<_>>()?;
        let mut record = Self::new(host_calls);
        record.images = images;
        // Zeros pad the list.
        while let Ok(stored @ 1..) = fields.u8() {
            let name = fields.c_string().ok()?;
            match stored {
                FUNCTION_WITH_STATE => _ = record.functions_with_state.insert(name, fields.c_string().ok()?),
                DEVICE_ONLY => _ = record.device_only.insert(name),
                _ => {
                    let known_use =
                        [KnownUse::OnlyRead, KnownUse::Constant].into_iter().find(|&known| known as u8 == stored)?;
                    record.unwritten.insert(name, known_use);
                }
            }
        }
        Some(record)
    }

    /// Returns the descriptor of the record's note, whose size is a multiple of [`NOTE_ALIGNMENT`].
    pub(crate) fn descriptor(&self) -> Vec<u8> {
        let mut bytes = vec![self.host_calls as u8];
        bytes.extend(size_field(self.images.len()).to_le_bytes());
        bytes.extend(self.images.as_flattened());
        for (name, &known_use) in &self.unwritten {
            bytes.extend([&[known_use as u8], *name, b"\0"].concat());
        }
        for (function, variable) in &self.functions_with_state {
            bytes.extend([&[FUNCTION_WITH_STATE], *function, b"\0", *variable, b"\0"].concat());
        }
        for name in &self.device_only {
            bytes.extend([&[DEVICE_ONLY], *name, b"\0"].concat());
        }
        bytes.resize(bytes.len().next_multiple_of(NOTE_ALIGNMENT), 0);
        bytes.extend(checksum(&bytes));
        bytes
    }
}

/// Returns a size or a count as a note stores it. One that is too large makes the note unreadable, and so absent.
pub(crate) fn size_field(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
}

/// Reads the name, the type and the descriptor of a note.
fn next_note<'a>(notes: &mut Cursor<'a>) -> Result<(&'a [u8], u32, &'a [u8])> {
    let padded = |size: u32| u64::from(size).next_multiple_of(NOTE_ALIGNMENT as u64);
    let name_size = notes.u32()?;
    let descriptor_size = notes.u32()?;
    let note_type = notes.u32()?;
    Ok((notes.take(padded(name_size))?, note_type, notes.take(padded(descriptor_size))?))
}

fn checksum(content: &[u8]) -> [u8; CHECKSUM_SIZE] {
    let mut checksum = [0; CHECKSUM_SIZE];
    blake3::Hasher::new().update(content).finalize_xof().fill(&mut checksum);
    checksum
}
