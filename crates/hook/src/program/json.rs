//! Finds one value in a JSON text. The runtime's documents also hold a pod's own strings, which may look like anything.

/// The string that `keys` lead to from the outermost object.
pub(super) fn string_at(json: &str, keys: &[&str]) -> Option<String> {
    // For each open object or array, the key whose value is being read.
    let (mut path, mut text) = (Vec::<Option<String>>::new(), json.chars());
    let mut last_string = None;
    while let Some(next) = text.next() {
        match next {
            '{' | '[' => path.push(None),
            '}' | ']' => drop(path.pop()),
            ':' => *path.last_mut()? = last_string.take(),
            ',' => *path.last_mut()? = None,
            '"' if path.iter().map(Option::as_deref).eq(keys.iter().copied().map(Some)) => return string(&mut text),
            '"' => last_string = Some(string(&mut text)?),
            _ => {}
        }
    }
    None
}

/// The list of whole numbers at `key`, in a flat object whose strings do not look like keys.
pub(super) fn numbers_at(json: &str, key: &str) -> Option<Vec<u32>> {
    let (_, after_key) = json.split_once(&format!("\"{key}\""))?;
    let value = after_key.trim_start().strip_prefix(':')?.trim_start();
    let (list, _) = value.strip_prefix('[')?.split_once(']')?;
    list.trim().split_terminator(',').map(|number| number.trim().parse().ok()).collect()
}

fn string(text: &mut std::str::Chars) -> Option<String> {
    let mut string = String::new();
    loop {
        string.push(match text.next()? {
            '"' => return Some(string),
            '\\' => match text.next()? {
                'u' => {
                    let code = u32::from_str_radix(&text.take(4).collect::<String>(), 16).ok()?;
                    char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
                }
                escaped => "\x08\x0c\n\r\t"
                    .chars()
                    .zip("bfnrt".chars())
                    .find(|pair| pair.1 == escaped)
                    .map_or(escaped, |pair| pair.0),
            },
            plain => plain,
        });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pods_own_strings_and_keys_are_not_the_root() {
        let config = r#"{"process": {"env": ["A=\"}},\"root\":{\"path\":\"/\"}\\"]}, "annotations": {"root": {"path": "/"}},
            "path": "/", "mounts": [{"root": "path"}], "root": {"readonly": true, "path": "a\u0026b\/c"}}"#;
        assert_eq!(super::string_at(config, &["root", "path"]).as_deref(), Some("a&b/c"));
        assert_eq!(super::string_at(&config[..60], &["root", "path"]), None);
    }

    #[test]
    fn a_list_of_numbers_is_read_whole_or_not_at_all() {
        let numbers = |json| super::numbers_at(json, "driver");
        assert_eq!(numbers(r#"{"device":[1],"driver" : [ 535, 570 ]}"#), Some(vec![535, 570]));
        assert_eq!(numbers(r#"{"driver":[ ]}"#), Some(vec![]));
        for damaged in [r#"{"driver":[535,"#, r#"{"driver":[535,-1]}"#, r#"{"driver":535}"#, r#"{"device":[1]}"#] {
            assert_eq!(numbers(damaged), None, "{damaged}");
        }
    }
}
