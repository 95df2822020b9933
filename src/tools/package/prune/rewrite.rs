//! Prunes one library, program, object, archive or container.
//!
//! The file is first planned, one *leaf* at a time. A leaf is the file itself, or a member if the file is an archive.
//! The new content is then written under a temporary name and read back for a check. If it is no gain, the old file may
//! stay.
//!
//! To *prune* is to drop the device images for unwanted GPUs, and a *plan* says which images stay. The result is a
//! *ledger*, which holds the report and the file's *service* to each GPU: how well the remaining code suits it. A
//! *bare* image is a file of its own. A *stray* container has no *registration record*, the data that points a runtime
//! at it. *Storage* is the compression that the user asks for.

use std::io::{self, Write};

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::{
    NOTABLE_ZEROS, PruneRequest, PrunedFile, check,
    editor::{Editor, storage_for},
    ledger::{self, PruneLedger, Services},
    linked, objects,
    original::Original,
    output::PruneOutput,
    plan::{self, PrunePlan},
};
use crate::{
    base::{Arena, Error, ErrorKind, Origin, Pieces, Result},
    format::{
        compress::Codec,
        container::Container,
        host::{
            archive::{Archive, MemberAttributes},
            edit::{self, archive::NewMember},
            nested::THIN_MAGIC,
            read::{self, FileKind, Records},
        },
        images::{self, ImagePlace, LeafFile},
    },
};

/// A file, with the plan for pruning it.
pub(super) struct Rewrite<'r, 'a> {
    request: &'r PruneRequest<'r>,
    origin: &'a Origin,
    /// The file's bytes before pruning.
    old: &'a [u8],
    /// The file itself or, in an archive, each member that may hold device code.
    leaves: &'a [LeafFile<'a>],
    /// The plan for each leaf.
    plans: Vec<PrunePlan>,
    /// The registration records of each leaf.
    records: Vec<Records>,
    /// What the pruned file has for each listed GPU.
    services: Services,
    ledger: PruneLedger,
    arena: &'a Arena,
}

/// The new bytes of a file.
enum RewrittenFile<'a> {
    Plain(Pieces<'a>),
    Archive(Vec<NewMember<'a>>, Vec<MemberAttributes>),
    Linked(Box<linked::PrunedLinkedFile<'a>>),
}

/// How the new bytes compare with the old.
enum RewriteEffect {
    /// The new bytes are the same as the old.
    None,
    /// The new bytes differ, but are not worth the loss of the original.
    NoGain,
    /// The new bytes are better than the old.
    Gain,
}

impl<'r, 'a> Rewrite<'r, 'a> {
    /// Plans the work, and fails if a chosen GPU would lose anything by it.
    pub(super) fn new(request: &'r PruneRequest<'r>, original: &'a Original<'a>, arena: &'a Arena) -> Result<Self> {
        let Original { origin, bytes: old, leaves, errors, .. } = original;
        request.report_progress(origin, "reading");
        if let Some(error) = ledger::all_in_one(errors.clone()) {
            return Err(error);
        }
        let mut rewrite = Self {
            request,
            origin,
            old,
            leaves,
            plans: Vec::new(),
            records: Vec::new(),
            services: Services::new(),
            ledger: PruneLedger::default(),
            arena,
        };
        for (index, leaf) in leaves.iter().enumerate() {
            rewrite.plan_leaf(original, index).map_err(|error| error.within(&leaf.origin))?;
        }
        Ok(rewrite)
    }

    /// Adds the plan for the leaf with this index, and notes what the leaf will have for each listed GPU.
    fn plan_leaf(&mut self, original: &Original<'_>, index: usize) -> Result<()> {
        let inventory = original.inventory(index)?;
        let plan = PrunePlan::new(self.request, &inventory)?;
        let listed_gpus =
            if self.request.selection.is_some() { plan::chosen_gpus(self.request, &inventory) } else { Vec::new() };
        let image_count = inventory.images.len();
        let has_only_stubs = image_count > 0 && inventory.emptied.is_empty() && inventory.are_stubs(0..image_count);
        for gpu in listed_gpus.into_iter().filter(|gpu| inventory.has_code_for(gpu.target.vendor())) {
            let service = plan::service(&gpu, &inventory, &plan.kept)?;
            // A stub defines nothing, so a leaf of stubs lacks nothing, whichever GPUs they are for.
            if has_only_stubs && service.best_fit().is_none() {
                continue;
            }
            self.services.entry(gpu).and_modify(|known| *known = known.or(service)).or_insert(service);
        }
        self.ledger.labels.extend(inventory.labels(|fat_binary| !fat_binary.is_stray).into_iter().cloned());
        self.ledger.serves_the_list |= plan.serves_the_list;
        self.plans.push(plan);
        self.records.push(inventory.records.unwrap_or_default());
        Ok(())
    }

    /// Writes the pruned file and checks it, unless the input can stay as it is.
    pub(super) fn write_to(mut self, output: &mut PruneOutput) -> Result<PruneLedger> {
        let content = self.new_content().map_err(|error| error.within(self.origin))?;
        self.write_content(content, output)
    }

    /// Works like `write_to`, for a file in a wheel or folder. A file of a kind that cannot be pruned is left as it is,
    /// with a warning.
    pub(super) fn write_if_possible(mut self, output: &mut PruneOutput) -> Result<PruneLedger> {
        match self.new_content().map_err(|error| error.within(self.origin)) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let mut ledger = PruneLedger::default();
                ledger.report.size_stayed = self.unwanted_size();
                ledger.left_alone.push(error);
                Ok(ledger)
            }
            content => self.write_content(content?, output),
        }
    }

    /// Writes and checks the new content, which is `None` if there is nothing to change.
    fn write_content(mut self, content: Option<RewrittenFile<'a>>, output: &mut PruneOutput) -> Result<PruneLedger> {
        let arena = Arena::default();
        let Some(content) = content else {
            if !output.is_optional() {
                output.write(|out| out.write_all(self.old), &arena)?;
                output.prepare()?;
            }
            return Ok(self.left_as_it_is());
        };
        self.request.report_progress(self.origin, "writing");
        let written = output.write(|out| content.write_to(self.old, out), &arena)?;
        self.request.report_progress(self.origin, "checking");
        let new_leaves = images::leaves(self.origin, written, &arena);
        let layout = content.as_linked().map(|linked_file| (&linked_file.expected, written));
        let checked = check::read_back(self.leaves, &self.plans, new_leaves, layout, self.request.options.storage)
            .map_err(|error| error.within(self.origin))?;

        let zeroed = content.as_linked().map_or(0, |linked_file| linked_file.zeroed);
        let effect = self.effect(written, zeroed, &checked.leaves, content.as_linked().is_some());
        let stays_as_it_is = match effect {
            RewriteEffect::None => output.is_optional(),
            // An archive that the user names as the output must hold its members, which a thin archive does not.
            RewriteEffect::NoGain if output.is_named && self.old.starts_with(THIN_MAGIC) => false,
            RewriteEffect::NoGain => output.is_in_place(),
            RewriteEffect::Gain => false,
        };
        if stays_as_it_is {
            output.discard();
            return Ok(self.left_as_it_is());
        }
        output.prepare()?;
        if self.request.options.storage.is_some() {
            let warnings = check::newer_drivers_needed(self.leaves, &checked.leaves)?;
            self.ledger.report.warnings.extend(warnings.into_iter().map(|warning| warning.within(self.origin)));
        }
        let kept = image_count(&checked.leaves);
        let file = PrunedFile {
            kept,
            removed: image_count(self.leaves) - kept,
            size_after: written.len() as u64,
            size_stayed: checked.size_stayed,
            size_zeroed: zeroed as u64,
            emptied_members: self.emptied_members(),
            ..self.unchanged_file()
        };
        self.ledger.add_file(self.origin, file, self.services);
        Ok(self.ledger)
    }

    /// Judges whether the `written` bytes are a gain. `zeroed` of them were freed, but stay in the file as zeros.
    fn effect(&self, written: &[u8], zeroed: usize, new: &[LeafFile<'_>], is_linked: bool) -> RewriteEffect {
        if written == self.old {
            return RewriteEffect::None;
        }
        if written.len() < self.old.len() || zeroed as u64 >= NOTABLE_ZEROS {
            return RewriteEffect::Gain;
        }
        // An object with fewer images gives its link less to do, even if it has kept its size.
        if !is_linked && written.len() == self.old.len() && image_count(new) < image_count(self.leaves) {
            return RewriteEffect::Gain;
        }
        // A codec that is asked for may be one that an older driver reads, so it is worth a larger file.
        if self.request.options.storage.is_some() && !codecs(self.leaves).is_subset(&codecs(new)) {
            return RewriteEffect::Gain;
        }
        RewriteEffect::NoGain
    }

    fn left_as_it_is(mut self) -> PruneLedger {
        let file = self.unchanged_file();
        self.ledger.add_file(self.origin, file, self.services);
        self.ledger
    }

    /// Returns the report on the file as it is before pruning.
    fn unchanged_file(&self) -> PrunedFile {
        PrunedFile {
            path: self.origin.path().to_owned(),
            member: self.origin.member().map(str::to_owned),
            kept: image_count(self.leaves),
            removed: 0,
            size_before: self.old.len() as u64,
            size_after: self.old.len() as u64,
            size_stayed: self.unwanted_size(),
            size_zeroed: 0,
            nothing_for: Vec::new(),
            emptied_members: Vec::new(),
        }
    }

    /// Returns the names of the archive's members that lose all their images. A member that is a bare image is not
    /// named, since it is for one GPU alone and leaves the archive.
    fn emptied_members(&self) -> Vec<String> {
        let is_emptied = |(leaf, plan): &(&LeafFile<'_>, &PrunePlan)| {
            leaf.origin != leaf.file && !is_bare_image(leaf) && plan.drops_any() && !plan.kept.contains(&true)
        };
        self.leaves.iter().zip(&self.plans).filter(is_emptied).map(|(leaf, _)| leaf.origin.file_name()).collect()
    }

    /// Returns the stored bytes of the images that the user does not want.
    pub(super) fn unwanted_size(&self) -> u64 {
        let images = self.leaves.iter().zip(&self.plans).flat_map(|(leaf, plan)| leaf.images.iter().zip(&plan.wanted));
        images.filter(|(_, is_wanted)| !**is_wanted).map(|(image, _)| image.stored.stored_size).sum()
    }

    /// Applies the plans, and returns the new content. It is `None` if there is nothing to change.
    fn new_content(&mut self) -> Result<Option<RewrittenFile<'a>>> {
        let storage = self.request.options.storage;
        let in_containers =
            self.leaves.iter().flat_map(|leaf| &leaf.images).filter(|image| image.place != ImagePlace::Bare);
        let containers: HashSet<Container> = in_containers.map(|image| image.stored.container).collect();
        self.ledger.can_compress = containers.into_iter().any(|container| storage_for(container, storage).is_some());
        if !self.ledger.can_compress && !self.plans.iter().any(PrunePlan::drops_any) {
            return Ok(None);
        }
        let content = match read::identify(self.old) {
            FileKind::Archive => self.archive()?,
            FileKind::Universal => {
                return Err(Error::unsupported("a universal file cannot be pruned").help("split it with `lipo -thin`"));
            }
            _ if self.leaves[0].is_linked() => {
                let linked_file =
                    linked::prune(self.editor(0), self.origin, self.old, &self.leaves[0].images, &self.records[0])?;
                RewrittenFile::Linked(Box::new(linked_file))
            }
            _ => match objects::prune_unlinked_file(self.editor(0), self.old)? {
                Some(pieces) => RewrittenFile::Plain(pieces),
                None => return Err(Error::unsupported("not a container, object, archive, program, library or wheel")),
            },
        };
        Ok(Some(content))
    }

    fn editor(&self, leaf: usize) -> Editor<'_, 'a> {
        Editor { request: self.request, plan: &self.plans[leaf], arena: self.arena }
    }

    /// Prunes each member of an archive. A thin archive becomes an ordinary one, so that the files which it names are
    /// left alone.
    fn archive(&self) -> Result<RewrittenFile<'a>> {
        let archive = Archive::open(self.origin, self.old, self.arena)?;
        let files: Vec<(Origin, &'a [u8])> = archive.files(self.origin, self.arena).collect::<Result<_>>()?;
        // Members may share a name, so each member takes the next leaf that has its name and its size.
        let mut leaves_named: HashMap<&Origin, Vec<usize>> = HashMap::default();
        for (index, leaf) in self.leaves.iter().enumerate().rev() {
            leaves_named.entry(&leaf.origin).or_default().push(index);
        }
        let mut with_leaves = Vec::new();
        for (origin, bytes) in &files {
            let is_its_leaf = |leaf: &mut usize| self.leaves[*leaf].size == bytes.len();
            let leaf = leaves_named.get_mut(origin).and_then(|leaves| leaves.pop_if(is_its_leaf));
            with_leaves.push((origin, *bytes, leaf));
        }

        let prune_member = |(origin, bytes, leaf): (&Origin, &'a [u8], Option<usize>)| {
            let name = origin.member().unwrap_or_default();
            let name = if self.old.starts_with(THIN_MAGIC) { name.rsplit('/').next().unwrap_or(name) } else { name };
            let content = match leaf {
                Some(leaf) if is_bare_image(&self.leaves[leaf]) && self.plans[leaf].drops_any() => return Ok(None),
                Some(leaf) => {
                    objects::prune_unlinked_file(self.editor(leaf), bytes).map_err(|error| error.within(origin))?
                }
                None => None,
            };
            Ok(Some((name.to_owned(), content.unwrap_or_else(|| bytes.into()))))
        };
        let pruned: Vec<Result<_>> = with_leaves.into_par_iter().map(prune_member).collect();
        let mut members = Vec::new();
        let mut attributes = Vec::new();
        for (member, member_attributes) in pruned.into_iter().zip(archive.attributes()?) {
            let Some(member) = member? else { continue };
            members.push(member);
            attributes.push(member_attributes);
        }
        Ok(RewrittenFile::Archive(members, attributes))
    }
}

impl<'a> RewrittenFile<'a> {
    fn as_linked(&self) -> Option<&linked::PrunedLinkedFile<'a>> {
        if let Self::Linked(linked_file) = self { Some(linked_file) } else { None }
    }

    fn write_to(&self, old: &[u8], out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Plain(pieces) => pieces.write_to(out),
            Self::Archive(members, attributes) => {
                edit::archive::write_with_attributes(members, attributes, Some(old), out)
            }
            Self::Linked(linked_file) => linked_file.content.write_to(out),
        }
    }
}

fn is_bare_image(leaf: &LeafFile<'_>) -> bool {
    leaf.images.first().is_some_and(|image| image.place == ImagePlace::Bare)
}

fn image_count(leaves: &[LeafFile<'_>]) -> usize {
    leaves.iter().map(|leaf| leaf.images.len()).sum()
}

fn codecs(leaves: &[LeafFile<'_>]) -> HashSet<Codec> {
    leaves.iter().flat_map(|leaf| &leaf.images).filter_map(|image| image.stored.compression()).collect()
}
