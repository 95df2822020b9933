//! Sums up what one library has for one GPU, which is called the library's *service* to that GPU.
//!
//! An image's target alone does not show that a GPU is served. nvcc gives every library that it links an image without
//! kernels, for its default GPU, and nothing at all is known of a fatbin entry of an unknown kind.
//!
//! A library *serves* a GPU that can load its code. `verify` and `prune` turn a service into the library's *standing*,
//! which is its vote on whether its package is meant for the GPU. A `Fit` says whether an image is machine code, must
//! be compiled first, or is only perhaps usable. A *machine* is a GPU with its settings and driver, of which the
//! default ones are *assumed*. A fat binary is *emptied* if `prune` has dropped all its images.

use std::cmp::Reverse;

use super::{FatBinaryImages, Fit, Inventory, LoadedImages, Loader, Standing, inventory::KernelScope, is_unknown_kind};
use crate::base::{Vendor, target::Suffix};

/// What one library has for one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ServiceToGpu {
    /// The best fit among the code that the GPU gets. [`Fit::Perhaps`] also stands for code that the GPU gets only with
    /// some drivers or settings.
    pub(crate) fit: Option<Fit>,
    /// The best fit in the stray containers, which no registration record leads to. A program loads them by hand if at
    /// all, so they are no sign that it runs.
    fit_of_strays: Option<Fit>,
    /// The GPUs that the library's kernels are meant for.
    scope: KernelScope,
}

impl ServiceToGpu {
    /// Combines two services: those of two members of an archive to one GPU, or those of one file to either of two
    /// GPUs.
    pub(crate) fn or(self, other: Self) -> Self {
        // A member without kernels serves nobody in an archive that has some.
        match (self.scope, other.scope) {
            (KernelScope::NoKernels, KernelScope::CertainGpus | KernelScope::AnyGpu) => return other,
            (KernelScope::CertainGpus | KernelScope::AnyGpu, KernelScope::NoKernels) => return self,
            _ => {}
        }
        Self {
            fit: self.fit.max(other.fit),
            fit_of_strays: self.fit_of_strays.max(other.fit_of_strays),
            scope: self.scope.max(other.scope),
        }
    }

    /// Returns this service with every fit lowered to [`Fit::Perhaps`], for a machine that is not the assumed one.
    pub(crate) fn in_doubt(self) -> Self {
        let doubted = |fit: Option<Fit>| fit.map(|_| Fit::Perhaps);
        Self { fit: doubted(self.fit), fit_of_strays: doubted(self.fit_of_strays), ..self }
    }

    /// Returns the best fit of all, counting the stray containers too.
    pub(crate) fn best_fit(self) -> Option<Fit> {
        self.fit.max(self.fit_of_strays)
    }

    /// Returns what the library says about whether its package runs on the GPU. Code that fits worse than `least` does
    /// not count. The result is `None` if the library has no kernels for the GPU's vendor.
    pub(crate) fn standing(self, least: Fit) -> Option<Standing> {
        match self.scope {
            KernelScope::NoKernels => None,
            _ if self.fit >= Some(least) => Some(Standing::Serves),
            KernelScope::CertainGpus => Some(Standing::ForOtherGpusOnly),
            KernelScope::AnyGpu => Some(Standing::HasNothing),
        }
    }
}

impl Inventory<'_, '_> {
    /// Sums up what a machine of this vendor gets from the file, given what it loads from each fat binary.
    pub(crate) fn service(&self, vendor: Vendor, loaded_by_fat_binary: &[LoadedImages]) -> ServiceToGpu {
        let scope = self.scope(vendor);
        let best_fit = |of_strays: bool| {
            let picks = self
                .fat_binaries
                .iter()
                .zip(loaded_by_fat_binary)
                .filter(|(fat_binary, _)| fat_binary.is_stray == of_strays);
            let mut images = Vec::new();
            for (_, loaded) in picks {
                images.extend(&loaded.images);
                images.extend(loaded.possible.iter().map(|&image| (image, Fit::Perhaps)));
            }
            images.sort_unstable_by_key(|&(image, fit)| (Reverse(fit), self.images[image].stored.size_to_read()));
            images.into_iter().find(|&(image, _)| self.counts_as_code(image, scope)).map(|(_, fit)| fit)
        };
        ServiceToGpu { fit: best_fit(false), fit_of_strays: best_fit(true), scope }
    }

    /// Orders images by the number of bytes that must be decompressed to learn whether they have kernels.
    fn cheapest_first(&self, images: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
        let mut images: Vec<usize> = images.collect();
        images.sort_unstable_by_key(|&image| self.images[image].stored.size_to_read());
        images.into_iter()
    }

    /// Whether any of these images is a sign that the file serves the GPUs that load it.
    pub(crate) fn has_code_among(&self, images: impl Iterator<Item = usize>) -> bool {
        let images: Vec<usize> = self.cheapest_first(images).collect();
        if images.iter().any(|&image| self.may_have_kernels(image)) {
            return true;
        }
        let file_has_kernels =
            || [Vendor::Amd, Vendor::Nvidia].iter().any(|&vendor| self.scope(vendor) != KernelScope::NoKernels);
        images.iter().any(|&image| self.counts_as_code(image, KernelScope::NoKernels)) && !file_has_kernels()
    }

    /// Whether an image serves the GPUs that load it. In a file with kernels, only an image that may have kernels does.
    /// In a file of nothing but variables or functions, any image of a known kind does.
    fn counts_as_code(&self, image: usize, scope: KernelScope) -> bool {
        match scope {
            KernelScope::NoKernels => !is_unknown_kind(&self.images[image].stored.label()),
            KernelScope::CertainGpus | KernelScope::AnyGpu => self.may_have_kernels(image),
        }
    }

    /// Returns which of the vendor's GPUs the file's kernels are meant for. Every GPU of a vendor needs this answer, so
    /// it is cached for AMD and for NVIDIA.
    fn scope(&self, vendor: Vendor) -> KernelScope {
        match vendor {
            Vendor::Amd => *self.amd_scope.get_or_init(|| self.find_scope(vendor)),
            Vendor::Nvidia => *self.nvidia_scope.get_or_init(|| self.find_scope(vendor)),
            Vendor::Spirv | Vendor::Cpu => self.find_scope(vendor),
        }
    }

    fn find_scope(&self, vendor: Vendor) -> KernelScope {
        let images_of = |is_wanted: fn(&FatBinaryImages) -> bool| {
            let fat_binaries = self
                .fat_binaries
                .iter()
                .filter(move |fat_binary| is_wanted(fat_binary) && self.concerns(fat_binary, vendor));
            let images = fat_binaries.flat_map(|fat_binary| fat_binary.images.iter().copied());
            self.cheapest_first(images.filter(move |&image| self.images[image].stored.target.is_for_vendor(vendor)))
        };
        let has_suffix =
            |image: usize| self.images[image].stored.target.sm().is_some_and(|sm| sm.suffix != Suffix::None);
        // The leftover inputs of a device link show only that there are kernels, and not which GPUs they are meant for.
        // The leftovers of NVIDIA's own libraries are for every GPU.
        let linked = || images_of(|fat_binary| fat_binary.loader != Loader::Leftover);
        let mut leftovers = images_of(|fat_binary| fat_binary.loader == Loader::Leftover);

        if linked().any(|image| !has_suffix(image) && self.may_have_kernels(image)) {
            KernelScope::AnyGpu
        } else if self.has_emptied(vendor) || linked().any(|image| self.may_have_kernels(image)) {
            KernelScope::CertainGpus
        } else if self.has_only_empty_fat_binaries(vendor) || leftovers.any(|image| self.may_have_kernels(image)) {
            KernelScope::AnyGpu
        } else {
            KernelScope::NoKernels
        }
    }
}
