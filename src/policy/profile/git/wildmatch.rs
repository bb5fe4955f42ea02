//! git's glob dialect, in which only `**` matches a slash. Unlike a policy's patterns it matches
//! bytes, and has backslash escapes and POSIX classes, but no braces.

/// Runs in time proportional to the product of the two lengths.
pub(super) fn wildmatch(mut pattern: &[u8], text: &[u8], ignores_case: bool) -> bool {
    // `reachable[n]` is whether the pattern so far matches the first `n` bytes of `text`.
    let mut reachable = Vec::from_iter((0..=text.len()).map(|length| length == 0));
    let mut is_component_start = true;
    while let [first, rest @ ..] = pattern {
        let star_count = pattern.iter().take_while(|&&byte| byte == b'*').count();
        if star_count > 0 {
            pattern = &pattern[star_count..];
            let is_recursive =
                star_count > 1 && is_component_start && matches!(pattern, [] | [b'/', ..]);
            let needs_slash = is_recursive && !pattern.is_empty();
            pattern = &pattern[usize::from(needs_slash)..];
            let mut is_within_star = false;
            for (index, &byte) in text.iter().enumerate() {
                is_within_star =
                    (is_within_star || reachable[index]) && (is_recursive || byte != b'/');
                reachable[index + 1] |= is_within_star && (!needs_slash || byte == b'/');
            }
            is_component_start = needs_slash;
            continue;
        }
        let mut accepted = [false; 256];
        pattern = match (first, rest) {
            (b'?', _) => {
                accepted = std::array::from_fn(|byte| byte != usize::from(b'/'));
                rest
            }
            (b'[', _) => match parse_class(rest, ignores_case, &mut accepted) {
                Some(rest) => rest,
                None => return false,
            },
            (b'\\', []) => return false,
            (b'\\', [literal, rest @ ..]) => {
                accepted[usize::from(*literal)] = true;
                rest
            }
            _ => {
                accepted[usize::from(fold_case(*first, ignores_case))] = true;
                rest
            }
        };
        for (index, &byte) in text.iter().enumerate().rev() {
            reachable[index + 1] =
                reachable[index] && accepted[usize::from(fold_case(byte, ignores_case))];
        }
        reachable[0] = false;
        is_component_start = *first == b'/';
    }
    reachable[text.len()]
}

fn fold_case(byte: u8, ignores_case: bool) -> u8 {
    if ignores_case { byte.to_ascii_lowercase() } else { byte }
}

/// Parses what follows a `[` into `accepted`, and returns the rest of the pattern.
fn parse_class<'a>(
    pattern: &'a [u8],
    ignores_case: bool,
    accepted: &mut [bool; 256],
) -> Option<&'a [u8]> {
    let is_negated = matches!(pattern, [b'!' | b'^', ..]);
    let mut rest = &pattern[usize::from(is_negated)..];
    loop {
        if let Some(class_text) = rest.strip_prefix(b"[:")
            && let Some(name) = class_text.split(|&byte| byte == b']').next()?.strip_suffix(b":")
        {
            let is_member = find_named_class(name)?;
            for byte in (0..=u8::MAX).filter(is_member) {
                accepted[usize::from(fold_case(byte, ignores_case))] = true;
            }
            rest = class_text.get(name.len() + 2..)?;
        } else {
            let low = take_literal(&mut rest)?;
            accepted[usize::from(low)] = true;
            if matches!(rest, [b'-', high, ..] if *high != b']') {
                rest = &rest[1..];
                for byte in low..=take_literal(&mut rest)? {
                    accepted[usize::from(fold_case(byte, ignores_case))] = true;
                }
            }
        }
        if let [b']', rest @ ..] = rest {
            accepted.iter_mut().for_each(|is_accepted| *is_accepted ^= is_negated);
            accepted[usize::from(b'/')] = false;
            return Some(rest);
        }
    }
}

fn take_literal(pattern: &mut &[u8]) -> Option<u8> {
    match pattern.split_off_first()? {
        b'\\' => pattern.split_off_first().copied(),
        &byte => Some(byte),
    }
}

fn find_named_class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| matches!(byte, b' ' | b'\t'),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| matches!(byte, b' '..=b'~'),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => u8::is_ascii_whitespace,
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}
