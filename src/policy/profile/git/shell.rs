//! Splits a shell command into words, without running it.

/// Replaces an expansion whose value is unknown. No configuration value contains this byte.
pub(super) const UNKNOWN: u8 = 0;
const MAX_SUBSTITUTION_DEPTH: usize = 8;

/// Returns the value of a shell variable, if it is known.
pub(super) type VariableLookup<'a> = &'a dyn Fn(&str) -> Option<Vec<u8>>;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Token {
    Word(Vec<u8>),
    /// An operator after which a new command starts.
    Separator,
    /// `>` or `>>`.
    OutputRedirection,
}

/// The commands inside substitutions follow the outer command's tokens.
pub(super) fn tokenize(command: &[u8], lookup: VariableLookup) -> Vec<Token> {
    let (mut tokens, mut pending) = (Vec::new(), vec![command]);
    for _ in 0..MAX_SUBSTITUTION_DEPTH {
        for command in std::mem::take(&mut pending) {
            tokenize_outer(command, lookup, &mut tokens, &mut pending);
        }
    }
    tokens
}

fn tokenize_outer<'a>(
    mut input: &'a [u8],
    lookup: VariableLookup,
    tokens: &mut Vec<Token>,
    substitutions: &mut Vec<&'a [u8]>,
) {
    let (mut word, mut is_quoted) = (Vec::new(), false);
    let end_word =
        |word: &mut Vec<u8>| (!word.is_empty()).then(|| Token::Word(std::mem::take(word)));
    while let Some(&byte) = input.split_off_first() {
        match (byte, is_quoted) {
            (b'"', _) => is_quoted = !is_quoted,
            (b'\'', false) => word.extend(take_enclosed(&mut input, b'\'', b'\'')),
            (b'\\', true) if !matches!(input, [b'$' | b'`' | b'"' | b'\\' | b'\n', ..]) => {
                word.push(byte)
            }
            (b'\\', _) => word.extend(input.split_off_first().filter(|&&next| next != b'\n')),
            (b'`', _) => {
                substitutions.push(take_enclosed(&mut input, b'`', b'`'));
                word.push(UNKNOWN);
            }
            (b'$', _) if input.starts_with(b"(") => {
                input = &input[1..];
                substitutions.push(take_enclosed(&mut input, b'(', b')'));
                word.push(UNKNOWN);
            }
            (b'$', _) => {
                let value = str::from_utf8(take_variable_name(&mut input)).ok().and_then(lookup);
                word.extend(value.unwrap_or(vec![UNKNOWN]));
            }
            (b' ' | b'\t' | b'<', false) => tokens.extend(end_word(&mut word)),
            (b'>', false) => {
                tokens.extend(end_word(&mut word).into_iter().chain([Token::OutputRedirection]));
                input = input.strip_prefix(b"&").unwrap_or(input);
            }
            (b'\n' | b';' | b'&' | b'|' | b'(' | b')', false) => {
                tokens.extend(end_word(&mut word).into_iter().chain([Token::Separator]));
            }
            _ => word.push(byte),
        }
    }
    tokens.extend(end_word(&mut word).into_iter().chain([Token::Separator]));
}

/// Consumes `input` through the `close` that matches an `open` already consumed.
fn take_enclosed<'a>(input: &mut &'a [u8], open: u8, close: u8) -> &'a [u8] {
    let mut depth = 1;
    let length = input.iter().take_while(|&&byte| {
        depth += if byte == close { -1 } else { i32::from(byte == open) };
        depth > 0
    });
    let (enclosed, rest) = input.split_at(length.count());
    *input = rest.get(1..).unwrap_or_default();
    enclosed
}

fn take_variable_name<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    if let Some(rest) = input.strip_prefix(b"{") {
        *input = rest;
        return take_enclosed(input, b'{', b'}');
    }
    let length = input.iter().take_while(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    input.split_off(..length.count()).unwrap_or_default()
}
