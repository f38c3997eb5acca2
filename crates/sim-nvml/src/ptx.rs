//! Runs the straight-line integer subset of PTX, as NVIDIA's "Parallel Thread Execution ISA" defines it.

use std::collections::HashMap;

/// A kernel with one parameter.
pub(crate) struct Kernel {
    pub(crate) name: String,
    instructions: Vec<Vec<String>>,
}

impl Kernel {
    /// `None` for anything but one kernel.
    pub(crate) fn parse(source: &str) -> Option<Self> {
        let name = source.split_once(".entry")?.1.split_once('(')?.0.trim().to_owned();
        let body = source.split_once('{')?.1.rsplit_once('}')?.0;
        let words = |statement: &str| -> Vec<String> {
            let words = statement.split(|c: char| c.is_whitespace() || ",[]".contains(c));
            words.filter(|word| !word.is_empty()).map(str::to_owned).collect()
        };
        let is_instruction = |words: &Vec<String>| words.first().is_some_and(|first| !first.starts_with('.'));
        Some(Self { name, instructions: body.split(';').map(words).filter(is_instruction).collect() })
    }

    /// Runs one thread. `memory` begins at the address `base`. `None` is an unknown instruction or a bad address.
    pub(crate) fn run(&self, thread: u32, parameter: u64, base: u64, memory: &mut [u8]) -> Option<()> {
        let mut registers = HashMap::from([("%tid.x", u64::from(thread))]);
        for instruction in &self.instructions {
            let words: Vec<_> = instruction.iter().map(String::as_str).collect();
            let value = |operand: &str| registers.get(operand).copied().or_else(|| operand.parse().ok());
            let cell = |operand: &str| {
                let offset = usize::try_from(value(operand)?.checked_sub(base)?).ok()?;
                Some(offset..offset.checked_add(4)?)
            };
            let (destination, result) = match words[..] {
                ["ld.param.u64", to, _] => (to, parameter),
                ["mov.u32" | "cvta.to.global.u64", to, from] => (to, value(from)?),
                ["mul.wide.u32", to, a, b] => (to, value(a)?.wrapping_mul(value(b)?)),
                ["add.u64", to, a, b] => (to, value(a)?.wrapping_add(value(b)?)),
                ["mad.lo.u32", to, a, b, c] => {
                    (to, value(a)?.wrapping_mul(value(b)?).wrapping_add(value(c)?) & 0xffff_ffff)
                }
                ["ld.global.u32", to, from] => {
                    (to, u32::from_le_bytes(memory.get(cell(from)?)?.try_into().ok()?).into())
                }
                ["st.global.u32", to, from] => {
                    memory.get_mut(cell(to)?)?.copy_from_slice(&(value(from)? as u32).to_le_bytes());
                    continue;
                }
                ["ret"] => break,
                _ => return None,
            };
            registers.insert(destination, result);
        }
        Some(())
    }
}
