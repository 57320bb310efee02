//! Sizes as people type them. Reading one never allocates, so the heap can do it for its settings.

/// `K`, `Ki` and `KiB` are 1,024 bytes, `KB` is 1,000, and so on up to `P`, in any letter case. With such a unit
/// the number may have a fraction, and the size is rounded down.
pub(crate) fn parse(text: &str) -> Option<u64> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let scale = match unit.as_bytes() {
        [] | [b'b' | b'B'] => 1,
        [prefix, rest @ ..] => {
            let power = b"KMGTP".iter().position(|known| known.eq_ignore_ascii_case(prefix))? as u32 + 1;
            match rest {
                [] | [b'i' | b'I'] | [b'i' | b'I', b'b' | b'B'] => 1024u128.pow(power),
                [b'b' | b'B'] => 1000u128.pow(power),
                _ => return None,
            }
        }
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if !number.contains(|c: char| c.is_ascii_digit()) || (scale == 1 && !fraction.is_empty()) {
        return None;
    }
    let value = digits(whole)
        .chain(digits(fraction))
        .try_fold(0u128, |value, digit| value.checked_mul(10)?.checked_add(digit.to_digit(10)?.into()))?;
    let divisor = digits(fraction).try_fold(1u128, |divisor, _| divisor.checked_mul(10))?;
    (value.checked_mul(scale)? / divisor).try_into().ok()
}

fn digits(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|&c| c != '_')
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        let good = [
            ("0", 0),
            ("4_096", 4096),
            ("2k", 2048),
            ("1.5 GiB", 3 << 29),
            ("8Mi", 8 << 20),
            (" .5 MB", 500_000),
        ];
        for (text, bytes) in good {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
        for text in
            ["", "_", ".k", "-1", "lots", "1.5", "1e9", "1GiBs", "1.2.3G", "1.+2k", "99999999999T", "1é"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
