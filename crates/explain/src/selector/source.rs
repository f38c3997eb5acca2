//! A selector as text: its terms are quoted to the user as they were written.

const BIND: &str = "cel.bind(";

/// One of the conditions that `&&` joins.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Term {
    pub(crate) written: String,
    /// With the bindings around it, so that it can stand alone.
    pub(crate) expression: String,
}

pub(crate) fn terms(expression: &str) -> Vec<Term> {
    let text = expression.trim();
    let parts = split(text, "&&");
    // `||` and `? :` bind less tightly than `&&`.
    let is_conjunction = parts.len() > 1 && split(text, "||").len() == 1 && split(text, ":").len() == 1;
    if is_conjunction {
        return parts.into_iter().flat_map(terms).collect();
    }
    if let Some(inner) = inside(text, "(") {
        return terms(inner);
    }
    if let Some(arguments) = inside(text, BIND)
        && let [name, value, body] = split(arguments, ",")[..]
    {
        // The line break ends a comment that the term may end with.
        let bind = |term: Term| Term { expression: format!("{BIND}{name},{value},{}\n)", term.expression), ..term };
        return terms(body).into_iter().map(bind).collect();
    }
    let on_one_line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    vec![Term { written: on_one_line, expression: text.into() }]
}

/// The same expression in what the CEL library can evaluate.
pub(super) fn portable(expression: &str) -> String {
    let mut text = without_bind(expression);
    // The library's `a.?b` fails on a missing key, and its `a[?'b']` does not.
    for at in starts_of(".?", &text).into_iter().rev() {
        let name: String = text[at + 2..].chars().take_while(|&c| c.is_ascii_alphanumeric() || c == '_').collect();
        text.replace_range(at..at + 2 + name.len(), &format!("[?'{name}']"));
    }
    text
}

fn starts_of(pattern: &str, text: &str) -> Vec<usize> {
    code(text).map(|(at, _)| at).filter(|&at| text[at..].starts_with(pattern)).collect()
}

/// The library lacks `cel.bind`, and a map over one element does the same.
fn without_bind(expression: &str) -> String {
    let mut text = expression.to_owned();
    // From the last to the first, which leaves the earlier ones where they are.
    for start in starts_of(BIND, expression).into_iter().rev() {
        let Some(length) = group_length(&text[start..]) else { continue };
        if let [name, value, body] = split(&text[start + BIND.len()..start + length - 1], ",")[..] {
            let replacement = format!("[{value}].map({name}, {body})[0]");
            text.replace_range(start..start + length, &replacement);
        }
    }
    text
}

/// What lies between `opening` and its closing bracket, if that is all of `text`.
fn inside<'a>(text: &'a str, opening: &str) -> Option<&'a str> {
    text.strip_prefix(opening)?.strip_suffix(')').filter(|_| group_length(text) == Some(text.len()))
}

/// Up to and with the bracket that closes the first one.
fn group_length(text: &str) -> Option<usize> {
    code(text).find(|&(at, depth)| depth == 0 && text[at..].starts_with(')')).map(|(at, _)| at + 1)
}

/// At each `separator` outside brackets.
fn split<'a>(text: &'a str, separator: &str) -> Vec<&'a str> {
    let mut parts = Vec::new();
    let mut start = 0;
    for (at, depth) in code(text) {
        if depth == 0 && at >= start && text[at..].starts_with(separator) {
            parts.push(&text[start..at]);
            start = at + separator.len();
        }
    }
    parts.push(&text[start..]);
    parts
}

/// The position of each character outside strings and comments, with the number of brackets that are open after it.
fn code(text: &str) -> impl Iterator<Item = (usize, i32)> {
    let mut depth = 0;
    let mut within = Within::Code;
    text.char_indices().filter_map(move |(at, c)| {
        within = match (within, c) {
            (Within::Escape { quote }, _) => Within::String { quote },
            (Within::String { quote }, '\\') => Within::Escape { quote },
            (Within::String { quote }, _) if c == quote => Within::Code,
            (Within::Comment, '\n') => Within::Code,
            (Within::String { .. } | Within::Comment, _) => within,
            (Within::Code, '"' | '\'') => Within::String { quote: c },
            (Within::Code, '/') if text[at..].starts_with("//") => Within::Comment,
            (Within::Code, _) => {
                match c {
                    '(' | '[' | '{' => depth += 1,
                    ')' | ']' | '}' => depth -= 1,
                    _ => {}
                }
                return Some((at, depth));
            }
        };
        None
    })
}

#[derive(Clone, Copy)]
enum Within {
    Code,
    String { quote: char },
    Escape { quote: char },
    Comment,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_conjunction_is_taken_apart() {
        let written = |text| Vec::from_iter(terms(text).into_iter().map(|term| term.written));
        assert_eq!(written("a == 'é && \\'' &&\n (f(b && c) && d)"), ["a == 'é && \\''", "f(b && c)", "d"]);
        assert_eq!(written("a && b || c"), ["a && b || c"]);
        assert_eq!(written("(a) == (b)"), ["(a) == (b)"]);
        assert_eq!(terms("cel.bind(g, x[1], g.a && g.b)")[1].expression, "cel.bind(g, x[1],g.b\n)");
    }

    #[test]
    fn nested_binds_become_maps() {
        assert_eq!(
            without_bind("cel.bind(a,1,cel.bind(b,'cel.bind(,)',c))"),
            "[1].map(a, ['cel.bind(,)'].map(b, c)[0])[0]"
        );
    }
}
