//! Tools for binary formats: `Cursor`, the bounds-checked reader that every parser uses; `ReadAllowance`, which limits
//! how much a file's tables may refer to; and `Pieces`, the list of byte slices that every writer returns.

use std::{borrow::Cow, io, ops::Range};

use super::error::{Error, Result};

/// Reads little-endian fields from a slice. Running past the end is an error that names the format and the offset.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    data: &'a [u8],
    position: usize,
    format: &'static str,
}

impl<'a> Cursor<'a> {
    /// `format` names the data in messages, for example "offload binary".
    pub(crate) fn new(data: &'a [u8], format: &'static str) -> Self {
        Self { data, position: 0, format }
    }

    pub(crate) fn position(&self) -> usize {
        self.position
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        &self.data[self.position..]
    }

    /// Returns a second cursor over the same data. `offset` is checked, since it usually comes from the input.
    pub(crate) fn at(&self, offset: u64) -> Result<Self> {
        match usize::try_from(offset) {
            Ok(position) if position <= self.data.len() => Ok(Self { position, ..*self }),
            _ => Err(self.damaged(&format!("offset {offset} lies outside its {} bytes", self.data.len()))),
        }
    }

    pub(crate) fn take(&mut self, size: u64) -> Result<&'a [u8]> {
        let rest = self.rest();
        let taken = usize::try_from(size).ok().and_then(|size| rest.get(..size));
        let taken =
            taken.ok_or_else(|| self.damaged(&format!("cut short: {size} bytes needed, {} left", rest.len())))?;
        self.position += taken.len();
        Ok(taken)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N as u64)?);
        Ok(array)
    }

    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub(crate) fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads up to and over a NUL, and returns the bytes before it.
    pub(crate) fn c_string(&mut self) -> Result<&'a [u8]> {
        let rest = self.rest();
        let length = memchr::memchr(0, rest).ok_or_else(|| self.damaged("a string has no end"))?;
        self.position += length + 1;
        Ok(&rest[..length])
    }

    /// Makes an error which says that the data is damaged at the current position.
    pub(crate) fn damaged(&self, problem: &str) -> Error {
        Error::damaged(format!("damaged {}: {problem}", self.format)).at(self.position)
    }
}

/// A limit on how many bytes a file's tables may refer to in all. Tables can name the same bytes again and again, and
/// so make a small file stand for terabytes of names or images.
pub(crate) struct ReadAllowance {
    left: usize,
    format: &'static str,
}

impl ReadAllowance {
    /// How many times its own size a file may refer to. Real files share little more than the tails of names.
    const FACTOR: usize = 16;

    /// Makes the allowance for `size` bytes of data. `format` names the data in messages, as for a [`Cursor`].
    pub(crate) fn new(size: usize, format: &'static str) -> Self {
        Self { left: size.saturating_mul(Self::FACTOR), format }
    }

    /// Takes `size` bytes off the allowance, and fails if fewer are left.
    pub(crate) fn spend(&mut self, size: usize) -> Result<()> {
        let format = self.format;
        let factor = Self::FACTOR;
        self.left = self.left.checked_sub(size).ok_or_else(|| {
            Error::limit(format!("damaged {format}: its parts overlap, and add up to over {factor} times its size"))
        })?;
        Ok(())
    }

    /// Counts `bytes` against the allowance, and returns them.
    pub(crate) fn count<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        self.spend(bytes.len()).map(|()| bytes)
    }
}

/// Output that is assembled from headers and borrowed images, so that no image is copied merely to be written.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pieces<'a> {
    pieces: Vec<Cow<'a, [u8]>>,
    len: usize,
}

impl<'a> Pieces<'a> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn push(&mut self, piece: impl Into<Cow<'a, [u8]>>) {
        let piece = piece.into();
        self.len += piece.len();
        self.pieces.push(piece);
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.len += other.len;
        self.pieces.extend(other.pieces);
    }

    /// Appends zeros without holding them all in memory.
    pub(crate) fn push_zeros(&mut self, count: usize) {
        static ZEROS: [u8; 16 << 10] = [0; _];
        (0..count).step_by(ZEROS.len()).for_each(|done| self.push(&ZEROS[..ZEROS.len().min(count - done)]));
    }

    /// Pads with zeros to a multiple of `alignment`.
    pub(crate) fn align(&mut self, alignment: usize) {
        self.push_zeros(self.len.next_multiple_of(alignment) - self.len);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.pieces.iter().map(|piece| &**piece)
    }

    pub(crate) fn equals(&self, mut bytes: &[u8]) -> bool {
        self.len == bytes.len() && self.iter().all(|piece| bytes.split_off(..piece.len()) == Some(piece))
    }

    /// Returns the bytes in this range, as far as there are any.
    pub(crate) fn slice(&self, range: Range<usize>) -> Pieces<'_> {
        let mut slice = Pieces::default();
        let mut start = 0;
        for piece in self.iter() {
            let end = start + piece.len();
            if start < range.end && range.start < end {
                slice.push(&piece[range.start.saturating_sub(start)..range.end.min(end) - start]);
            }
            start = end;
        }
        slice
    }

    /// Returns the same bytes, with a copy in place of each piece that does not lie within `source`.
    pub(crate) fn borrowing_only<'s>(self, source: &'s [u8]) -> Pieces<'s> {
        let within = |piece: &[u8]| source.get(source.element_offset(piece.first()?)?..)?.get(..piece.len());
        let pieces =
            self.pieces.into_iter().map(|piece| within(&piece).map_or_else(|| piece.into_owned().into(), Cow::from));
        Pieces { pieces: pieces.collect(), len: self.len }
    }

    /// Returns all bytes in one slice, which is a copy unless there is only one piece.
    pub(crate) fn joined(&self) -> Cow<'_, [u8]> {
        if let [whole] = &self.pieces[..] { Cow::Borrowed(whole) } else { self.pieces.concat().into() }
    }

    pub(crate) fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()> {
        self.iter().try_for_each(|piece| out.write_all(piece))
    }
}

impl<'a> From<&'a [u8]> for Pieces<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { pieces: vec![Cow::Borrowed(bytes)], len: bytes.len() }
    }
}

impl From<Vec<u8>> for Pieces<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len(), pieces: vec![Cow::Owned(bytes)] }
    }
}
