//! Evaluates CEL selectors on devices, as the scheduler does.

mod source;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::resource::v1::DeviceAttribute;
use kube_cel::{
    KubeCelExt,
    cel::{Context, ExecutionError, IdedExpr, ParseErrors, Value, parser::Parser},
};

pub(crate) use self::source::terms;
use crate::catalog::PublishedDevice;

pub(crate) struct Evaluator {
    context: Context<'static>,
    /// Versions and quantities, by the call that makes them.
    constants: HashMap<String, Value>,
}

pub(crate) struct Selector {
    tree: IdedExpr,
    /// Its words, among which are the names of the attributes that it reads.
    words: BTreeSet<String>,
    /// The domains that it may read. The scheduler answers with an empty map for one that a device lacks.
    domains: BTreeSet<String>,
}

/// Only a missing key is sure to fail in the scheduler too, whose CEL knows more than this one.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SelectorError {
    #[error("there is no key {0}")]
    MissingKey(String),
    #[error("{}", .0.errors.first().map_or("", |error| &error.msg))]
    Syntax(#[source] ParseErrors),
    #[error("the attribute {0} is of a kind that gpudra cannot read, such as a list")]
    Unreadable(String),
    #[error("it is neither true nor false")]
    NotBoolean,
    #[error(transparent)]
    Evaluation(ExecutionError),
}

impl Selector {
    pub(crate) fn new(expression: &str) -> Result<Self, SelectorError> {
        let parser = Parser::new().enable_optional_syntax(true);
        let tree = parser.parse(&source::portable(expression)).map_err(SelectorError::Syntax)?;
        let domains = expression.split(['"', '\'']).filter(|text| text.contains('.')).map(Into::into).collect();
        let words = expression.split(|c: char| !c.is_alphanumeric() && c != '_').map(Into::into).collect();
        Ok(Self { tree, words, domains })
    }
}

impl Evaluator {
    pub(crate) fn new() -> Self {
        Self { context: Context::default().with_all(), constants: HashMap::new() }
    }

    pub(crate) fn matches(&mut self, selector: &Selector, device: &PublishedDevice) -> Result<bool, SelectorError> {
        if let Some(name) = device.unreadable_attributes().find(|name| selector.words.contains(*name)) {
            return Err(SelectorError::Unreadable(name.into()));
        }
        let variable = self.device_variable(device, &selector.domains);
        let mut scope = self.context.new_inner_scope();
        scope.add_variable_from_value("device", variable);
        match Value::resolve(&selector.tree, &scope) {
            Ok(Value::Bool(matches)) => Ok(matches),
            Ok(_) => Err(SelectorError::NotBoolean),
            Err(ExecutionError::NoSuchKey(key)) => Err(SelectorError::MissingKey(key.to_string())),
            Err(error) => Err(SelectorError::Evaluation(error)),
        }
    }

    fn device_variable(&mut self, device: &PublishedDevice, domains: &BTreeSet<String>) -> Value {
        let attributes = device.spec.attributes.iter().flatten().map(|(name, value)| (name, self.attribute(value)));
        let attributes = by_domain(device.driver, domains, attributes);
        let capacity = device.spec.capacity.iter().flatten();
        let capacity = capacity.map(|(name, amount)| (name, self.constant("quantity", &amount.value.0)));
        let fields = [
            ("driver", device.driver.to_owned().into()),
            ("allowMultipleAllocations", Value::Bool(device.spec.allow_multiple_allocations == Some(true))),
            ("attributes", attributes),
            ("capacity", by_domain(device.driver, domains, capacity)),
        ];
        HashMap::from(fields).into()
    }

    fn attribute(&mut self, attribute: &DeviceAttribute) -> Value {
        match attribute {
            DeviceAttribute { string: Some(text), .. } => text.clone().into(),
            DeviceAttribute { int: Some(number), .. } => Value::Int(*number),
            DeviceAttribute { bool: Some(flag), .. } => Value::Bool(*flag),
            DeviceAttribute { version, .. } => self.constant("semver", version.as_deref().unwrap_or_default()),
        }
    }

    /// The library makes versions and quantities only by evaluating a call. One that it refuses becomes null, so that
    /// it fails only the selectors that read it.
    fn constant(&mut self, function: &str, text: &str) -> Value {
        let evaluate = |call: &String| match Parser::new().parse(call) {
            Ok(tree) => Value::resolve(&tree, &self.context).unwrap_or(Value::Null),
            Err(_) => Value::Null,
        };
        self.constants.entry(format!("{function}({text:?})")).or_insert_with_key(evaluate).clone()
    }
}

fn by_domain<'a>(driver: &str, domains: &BTreeSet<String>, values: impl Iterator<Item = (&'a String, Value)>) -> Value {
    let mut all: BTreeMap<_, HashMap<String, Value>> =
        domains.iter().map(|domain| (domain.clone(), HashMap::new())).collect();
    for (name, value) in values {
        let (domain, name) = name.split_once('/').unwrap_or((driver, name));
        all.entry(domain.into()).or_default().insert(name.into(), value);
    }
    all.into_iter().map(|(domain, values)| (domain, Value::from(values))).collect::<HashMap<_, _>>().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{catalog::Catalog, snapshot::Snapshot};

    #[test]
    fn selectors_as_people_write_them_give_the_schedulers_answers() {
        let attributes =
            serde_json::json!({"arch": {"string": "ada"}, "cuda": {"version": "12.4.0"}, "a.b/bus": {"int": 3}});
        let device =
            serde_json::json!({"name": "d", "attributes": attributes, "capacity": {"memory": {"value": "40Gi"}}});
        let spec = serde_json::json!({"driver": "x.y", "pool": {"name": "p", "generation": 1}, "devices": [device]});
        let slices = vec![serde_json::from_value(serde_json::json!({"spec": spec})).unwrap()];
        let snapshot = Snapshot { slices, claims: Ok(Vec::new()), events: Vec::new(), drivers: None };
        let missing = |key: &str| Err(Some(key.to_owned()));
        for (expression, expected) in [
            ("device.driver == 'x.y' && device.attributes['a.b'].bus == 3", Ok(true)),
            ("device.capacity['x.y'].memory.compareTo(quantity('80Gi')) >= 0", Ok(false)),
            ("device.capacity['x.y'].memory == quantity('40960Mi')", Ok(true)),
            ("device.attributes['x.y'].cuda.isGreaterThan(semver('12.0.0'))", Ok(true)),
            ("cel.bind(g, device.attributes[\"x.y\"], g.arch.upperAscii().matches('^A'))", Ok(true)),
            ("has(device.attributes['other.io'].arch) || 'uuid' in device.attributes['x.y']", Ok(false)),
            ("device.attributes['x.y'].?uuid.orValue('') == ''", Ok(true)),
            ("device.attributes['x.y'].uuid == 'u' && false", Ok(false)),
            ("cel.bind(g, device.attributes['x.y'], g.uuid == 'u')", missing("uuid")),
            ("device.attributes['other.io']['arch'] == 'ada'", missing("arch")),
        ] {
            let verdict =
                Evaluator::new().matches(&Selector::new(expression).unwrap(), &Catalog::new(&snapshot).devices[0]);
            let verdict = verdict.map_err(|error| match error {
                SelectorError::MissingKey(key) => Some(key),
                _ => None,
            });
            assert_eq!(verdict, expected, "{expression}");
        }
    }
}
