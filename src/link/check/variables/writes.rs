//! Finds the variables that the device code of one link never writes.
//!
//! A variable counts as written unless every use of its address is known only to read. Bitcode and PTX show those uses,
//! as *flows* ([`crate::format::address_flows`]). Machine code does not, so it counts as writing every variable that it
//! refers to. A *member* is one piece of device code in the link, and its *unit* is the object that holds it.

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use crate::{
    base::{Arena, ImageFormat, target::Sm},
    format::{
        address_flows::{AddressFlows, Place},
        payload,
    },
    jobs::cache::Memo,
    link::members::DeviceMember,
};

/// Returns those of the `variables` that the members define and only read. The answer is kept in `memo`, so that a link
/// whose device code is unchanged does not read that code again.
pub(super) fn only_read<'a>(
    members: &[DeviceMember<'_, 'a>],
    variables: &[&'a [u8]],
    memo: &Memo<'_>,
    arena: &'a Arena,
) -> HashSet<&'a [u8]> {
    // nvcc's LTO-IR cannot be read, so it may write any variable.
    if variables.is_empty() || members.iter().any(|member| member.code.is_lto_ir) {
        return HashSet::default();
    }
    let key = |_: &()| {
        let codes = members.par_iter().flat_map_iter(|member| [Some(member.code.image.bytes), ptx_of(member)]);
        let hashes: Vec<[u8; 32]> = codes.map(|code| blake3::hash(code.unwrap_or_default()).into()).collect();
        let mut hasher = blake3::Hasher::new();
        hasher.update(&hashes.len().to_le_bytes()).update(hashes.as_flattened()).update(&variables.join(&0));
        hasher.finalize()
    };
    // The memo's value has a byte for each variable, which is 1 if the variable is only read.
    let analyse = |_: &()| {
        let flows = LinkFlows::from_variables(members, variables);
        let written = flows.leading_to_write();
        let is_only_read =
            |name| flows.followed_parameters.contains_key(name) && !written.contains(&Place::Symbol(name));
        Ok(variables.iter().map(|&name| u8::from(is_only_read(name))).collect())
    };
    let answers = memo.values(&[()], key, analyse, arena).unwrap_or_default().concat();
    variables.iter().zip(answers).filter(|&(_, answer)| answer == 1).map(|(&name, _)| name).collect()
}

/// Returns the PTX that the member's cubin was compiled from, if its unit has kept that. PTX for another virtual
/// architecture proves nothing, since the source may test `__CUDA_ARCH__`.
fn ptx_of<'a>(member: &DeviceMember<'_, 'a>) -> Option<&'a [u8]> {
    let cubin = &member.code.image;
    let sm = cubin.target.sm().filter(|_| cubin.format() == ImageFormat::Cubin)?;
    let only_image = |format, sm| {
        let images = member.unit.code.iter().map(|code| &code.image);
        let mut matching = images.filter(|image| image.format() == format && image.target.sm() == Some(sm));
        matching.next().filter(|_| matching.next().is_none())
    };
    // After `ld -r`, a unit has the images of several sources, and nothing tells which belong together.
    if member.unit.nvcc_modules().count() != 1 || only_image(ImageFormat::Cubin, sm).is_none() {
        return None;
    }
    let virtual_sm = Sm { number: payload::virtual_sm_number(cubin.bytes)?, ..sm };
    Some(only_image(ImageFormat::Ptx, virtual_sm)?.bytes)
}

/// The flows of the members that have been read.
#[derive(Default)]
struct LinkFlows<'a> {
    /// The places that each place leads to.
    targets: HashMap<Place<'a>, Vec<Place<'a>>>,
    /// For each name that is defined, the number of parameters whose flows are known in all its definitions.
    followed_parameters: HashMap<&'a [u8], usize>,
}

impl<'a> LinkFlows<'a> {
    /// Reads the members that name one of the variables, and then those that name a function which an address gets to.
    fn from_variables(members: &[DeviceMember<'_, 'a>], variables: &[&'a [u8]]) -> Self {
        let global_names: HashSet<&[u8]> =
            members.iter().flat_map(|member| &member.symbols).map(|symbol| symbol.name).collect();
        let private_variables: Vec<&[u8]> =
            variables.iter().copied().filter(|name| !global_names.contains(name)).collect();
        let (mut wanted, mut unread): (Vec<_>, Vec<_>) = members
            .par_iter()
            .partition(|member| private_variables.iter().any(|name| member.code.image.bytes.contains_str(name)));
        let mut link = Self::default();
        loop {
            let names = link.names_reached_from(variables);
            wanted.extend(
                unread.extract_if(.., |member| member.symbols.iter().any(|symbol| names.contains(symbol.name))),
            );
            if wanted.is_empty() {
                return link;
            }
            let flows_of = |member: &DeviceMember<'_, 'a>| {
                payload::address_flows(member.code.image.bytes, ptx_of(member), &member.symbols)
            };
            let files: Vec<AddressFlows<'a>> = wanted.par_drain(..).map(flows_of).collect();
            files.into_iter().for_each(|file| link.add(file));
        }
    }

    fn add(&mut self, file: AddressFlows<'a>) {
        for (from, to) in file.flows {
            self.targets.entry(from).or_default().push(to);
        }
        for definition in file.definitions {
            let count = self.followed_parameters.entry(definition.name).or_insert(usize::MAX);
            *count = definition.followed_parameters.min(*count);
        }
    }

    /// Returns the variables, and the functions that take or return the address of one.
    fn names_reached_from(&self, variables: &[&'a [u8]]) -> HashSet<&'a [u8]> {
        let places = reached(&self.targets, variables.iter().map(|name| Place::Symbol(name)).collect());
        let name_of = |place| match place {
            Place::Symbol(name) | Place::Parameter(name, _) => Some(name),
            Place::Written => None,
        };
        places.into_iter().filter_map(name_of).collect()
    }

    /// Returns the places from which an address may get to a write, or to a function whose code is unknown.
    fn leading_to_write(&self) -> HashSet<Place<'a>> {
        let mut sources: HashMap<Place<'a>, Vec<Place<'a>>> = HashMap::default();
        for (&from, targets) in &self.targets {
            targets.iter().for_each(|&to| sources.entry(to).or_default().push(from));
        }
        let may_write = |place: &Place<'a>| match *place {
            Place::Symbol(_) => false,
            Place::Parameter(function, position) => {
                self.followed_parameters.get(function).is_none_or(|&count| position >= count)
            }
            Place::Written => true,
        };
        reached(&sources, sources.keys().copied().filter(may_write).collect())
    }
}

/// Returns the `pending` places, and all that `edges` lead to from there.
fn reached<'a>(edges: &HashMap<Place<'a>, Vec<Place<'a>>>, mut pending: Vec<Place<'a>>) -> HashSet<Place<'a>> {
    let mut places = HashSet::default();
    while let Some(place) = pending.pop() {
        if places.insert(place) {
            pending.extend(edges.get(&place).into_iter().flatten());
        }
    }
    places
}
