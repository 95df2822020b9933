//! Tests that every container of device images (offload binary, bundle and fatbin) gives back what went in, and that no
//! damage to one causes a panic.
//!
//! `offload_binaries`, `bundles` and `fatbins` are proptest strategies. Each yields random images and the bytes of a
//! container that holds them.

use proptest::{collection::vec, prelude::*, sample::select};

use super::{
    bundle::{self, BundleCompression},
    fatbin,
    offload_binary::{self, OffloadBinaryVersion, OffloadImage},
    parse,
};
use crate::{
    base::{Arena, Image, Pieces, Target, llvm::Release, machine::ObjectFormat},
    format::compress::{Codec, Compression},
};

/// The target and the bytes of each image.
type TestImages = Vec<(Target, Vec<u8>)>;

fn to_bytes(pieces: &Pieces<'_>) -> Vec<u8> {
    pieces.joined().into_owned()
}

fn read_back(bytes: &[u8]) -> crate::base::Result<TestImages> {
    let arena = Arena::default();
    let read = |image: super::StoredImage<'_>| {
        super::ImageReader::default().check_hash(&image)?;
        Ok((image.target.clone(), image.read()?.into_owned()))
    };
    parse(bytes, &arena)?.into_iter().map(read).collect()
}

fn payload() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![vec(any::<u8>(), 0..200), vec(0..2u8, 0..600), Just(b"CCOB__CLANG_OFFLOAD_BUNDLE__".to_vec())]
}

fn target(archs: &'static [&'static str]) -> impl Strategy<Value = Target> {
    select(archs).prop_map(|arch| Target::from_arch(arch).unwrap())
}

fn amd_images() -> impl Strategy<Value = TestImages> {
    vec((target(&["gfx90a", "gfx942:sramecc+:xnack-", "gfx10-3-generic"]), payload()), 1..5)
}

fn compression(codecs: &'static [Codec]) -> impl Strategy<Value = Option<Compression>> {
    proptest::option::of(select(codecs).prop_map(|codec| Compression { codec, level: None }))
}

fn offload_binaries() -> impl Strategy<Value = (TestImages, Vec<u8>)> {
    (amd_images(), select(&[OffloadBinaryVersion::One, OffloadBinaryVersion::Two][..])).prop_map(|(images, version)| {
        let entries = images.iter().map(|(target, image)| {
            let pairs = vec![(&b"arch"[..], target.arch().as_bytes()), (b"triple", target.triple().as_bytes())];
            // In LLVM's numbering, image kind 1 is an object and offload kind 4 is HIP.
            OffloadImage { image_kind: 1, offload_kind: 4, flags: 0, pairs, image }
        });
        let bytes = to_bytes(&offload_binary::write(&entries.collect::<Vec<_>>(), version));
        (images, bytes)
    })
}

fn bundles() -> impl Strategy<Value = (TestImages, Vec<u8>)> {
    let settings = (1..100usize, 1..=3u16, compression(&[Codec::Zstd, Codec::Zlib]));
    (amd_images(), settings).prop_map(|(images, (alignment, version, compression))| {
        let devices = images.iter().map(|(target, bytes)| (bundle::device_id("hipv4", target), &bytes[..]));
        let entries: Vec<_> = devices.chain([(Release::of(None).placeholder_host_id.to_owned(), &[][..])]).collect();
        let packing = compression.map(|compression| BundleCompression { version, compression });
        let bytes = to_bytes(&bundle::write(&entries, alignment, packing).unwrap());
        (images, bytes)
    })
}

fn fatbins() -> impl Strategy<Value = (TestImages, Vec<u8>)> {
    let ptx = "[ -~\n]{0,200}".prop_map(|text| format!(".version 8.0\n.target sm_80\n{text}").into_bytes());
    // The literal is the start of a cubin's ELF header. Like every real cubin, the result is a multiple of 8 bytes
    // long.
    let cubin = vec(any::<[u8; 8]>(), 0..30).prop_map(|words| {
        [b"\x7fELF\x02\x01\x01\x33\x07\0\0\0\0\0\0\0\x02\0\xbe\0\0\0\0\0", words.as_flattened()].concat()
    });
    let images = vec((target(&["sm_80", "sm_90a", "sm_100f"]), prop_oneof![ptx, cubin]), 0..5);
    (images, compression(&[Codec::Zstd, Codec::Lz4])).prop_map(|(images, compression)| {
        let borrowed: Vec<_> = images.iter().map(|(target, bytes)| Image { target: target.clone(), bytes }).collect();
        let bytes = to_bytes(&fatbin::write(&borrowed, ObjectFormat::Elf, compression).unwrap());
        (images, bytes)
    })
}

fn containers() -> impl Strategy<Value = (TestImages, Vec<u8>)> {
    prop_oneof![offload_binaries(), bundles(), fatbins()]
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn containers_laid_end_to_end_round_trip(containers in vec((containers(), 0..20usize), 1..4)) {
        let mut images = Vec::new();
        let mut file = Vec::new();
        for ((inside, bytes), padding) in containers {
            images.extend(inside);
            file.extend(bytes);
            file.extend(vec![0; padding]);
        }
        prop_assert_eq!(read_back(&file).unwrap(), images);
    }

    #[test]
    fn keys_and_values_round_trip(pairs in vec(("[ab]{0,3}", "[ab,=]{0,4}"), 0..8), is_version_two in any::<bool>(), flags in any::<u32>()) {
        let pairs = pairs.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())).collect();
        let entry = OffloadImage { image_kind: 2, offload_kind: 8, flags, pairs, image: b"image" };
        let bytes = to_bytes(&offload_binary::write(std::slice::from_ref(&entry), if is_version_two { OffloadBinaryVersion::Two } else { OffloadBinaryVersion::One }));
        prop_assert_eq!(&offload_binary::read(&bytes).unwrap().entries[0].0, &entry);
    }

    #[test]
    fn text_bundles_round_trip(entries in vec(("[a-z:+-]{1,20}", "[ -~\r\n]{0,80}"), 0..4)) {
        let entries: Vec<_> = entries.iter().map(|(id, text)| (id.as_str(), text.as_bytes())).collect();
        let bytes = to_bytes(&bundle::text::write(&entries, "//"));
        let read: Vec<_> = bundle::text::read(&bytes, "//").unwrap().iter().map(|entry| (entry.id, entry.bytes)).collect();
        prop_assert_eq!(read, entries);
    }

    #[test]
    fn a_container_that_is_cut_short_never_reads_as_whole((images, bytes) in containers(), at in any::<prop::sample::Index>()) {
        let truncated = &bytes[..at.index(bytes.len())];
        prop_assert!(images.is_empty() || read_back(truncated).ok() != Some(images));
    }

    #[test]
    fn damage_is_read_or_refused_with_its_offset((_, mut bytes) in containers(), changes in vec((0..120usize, any::<u8>()), 1..4)) {
        for (at, byte) in changes {
            let at = at % bytes.len();
            bytes[at] = byte;
        }
        prop_assert!(read_back(&bytes).err().is_none_or(|error| error.diagnostic().offset().is_some()));
    }
}

#[test]
fn bundle_ids_of_every_generation() {
    let target = |id| bundle::target_of_id(id).map(|(_, target)| format!("{} {}", target.triple(), target.arch()));
    for id in [
        "hip-amdgcn-amd-amdhsa-gfx11-generic",
        "hipv4-amdgcn-amd-amdhsa--gfx11-generic",
        "hip-amdgcn-amd-amdhsa-unknown-gfx11-generic",
    ] {
        assert_eq!(target(id).unwrap(), "amdgcn-amd-amdhsa gfx11-generic");
    }
    assert_eq!(target("openmp-x86_64-pc-linux-gnu-").unwrap(), "x86_64-pc-linux-gnu ");
    assert_eq!(target("host-x86_64-unknown-linux"), None);
}
