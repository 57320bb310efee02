//! `.npz` archives.

use super::*;

/// Where a field of the last member's entry in the archive's directory is.
fn directory_field(archive: &mut [u8], offset: usize) -> &mut [u8] {
    let entry = archive.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    &mut archive[entry + offset..][..4]
}

#[test]
fn arrays_are_read_by_name_and_other_members_do_not_stop_that() {
    let (bias, text) = (plain_npy("'>i2'", "(2,)", &[0, 7, 1, 0]), plain_npy("'<U1'", "()", &[0; 4]));
    let members: [(_, &[u8]); _] = [
        ("conv1/bias:0.npy", &bias),
        ("labels.npy", &text),
        ("README", b"hello"),
        ("__MACOSX/._labels.npy", b"\0\x05\x16\x07"),
        ("broken.npy", b"not an array"),
        ("größe", &bias),
    ];
    for method in [Stored, Deflated] {
        let opened = Safetensors::from_bytes(zip(&members, method)).unwrap();
        assert!(opened.names().eq(["conv1/bias:0", "labels", "broken", "größe"]));
        assert_eq!(opened.shape("größe").unwrap(), [2]);
        assert_eq!(values(opened.get("conv1/bias:0")), [7.0, 256.0]);
        assert!(
            message(opened.get("labels")).starts_with(r#"tensor "labels": dtype "<U1" is not supported"#)
        );
        assert!(message(opened.get("broken")).ends_with("it lacks the magic string"));
    }
}

#[test]
fn no_damage_gives_other_values() {
    for method in [Stored, Deflated] {
        let whole = zip(&[("x.npy", &plain_npy("'|u1'", "(3,)", &[1, 2, 3]))], method);
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 4;
            match Safetensors::from_bytes(flipped).and_then(|opened| opened.get("x")) {
                Err(error) => assert!(!matches!(error, tensorheap::Error::Io { .. }), "{error}"),
                found => assert_eq!(values(found), [1.0, 2.0, 3.0]),
            }
            assert!(message(Safetensors::from_bytes(whole[..at].to_vec())).contains("truncated"));
        }
    }
}

#[test]
fn an_archive_expands_no_further_than_deflate_can_or_the_budget_allows() {
    const LEN: usize = 1 << 22;
    let mut zeros = zip(&[("x.npy", &plain_npy("'|u1'", &format!("({LEN},)"), &vec![0; LEN]))], Deflated);
    let opened = Safetensors::from_bytes(zeros.clone()).unwrap();
    assert_eq!(opened.get("x").unwrap().len(), LEN);
    assert!(
        message(opened.get_in("x", Budgeted::new(TensorHeap, Budget::new(LEN - 1))))
            .starts_with("out of memory")
    );

    directory_field(&mut zeros, 24).copy_from_slice(&(1u32 << 31).to_le_bytes());
    assert!(
        message(Safetensors::from_bytes(zeros.clone()))
            .ends_with("2147483648 bytes; the limit is 1032 times")
    );
    directory_field(&mut zeros, 20).copy_from_slice(&(1u32 << 30).to_le_bytes());
    assert!(message(Safetensors::from_bytes(zeros)).ends_with("claim more bytes than it has"));
}

#[test]
fn a_header_that_claims_more_than_its_member_is_refused_before_allocating() {
    let archive = zip(&[("x.npy", &plain_npy("'<f8'", "(10000, 10000)", &[]))], Deflated);
    assert!(message(Safetensors::from_bytes(archive).unwrap().shape("x")).contains("truncated"));
}
