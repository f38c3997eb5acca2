//! Evaluates CEL selectors on devices, as the scheduler does.

mod source;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kube_cel::{
    KubeCelExt,
    cel::{Context, ExecutionError, IdedExpr, Value, parser::Parser},
};

pub(crate) use self::source::terms;
use crate::market::Offer;

pub(crate) struct Evaluator {
    context: Context<'static>,
    /// Versions and quantities, by the call that makes them.
    constants: HashMap<String, Value>,
}

pub(crate) struct Selector {
    tree: IdedExpr,
    /// The scheduler answers with an empty map for a domain that a device lacks.
    domains: BTreeSet<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    MissingKey(String),
    /// The scheduler's CEL may well understand it.
    NotUnderstood(String),
}

impl Selector {
    pub(crate) fn new(expression: &str) -> Result<Self, String> {
        let tree = Parser::new().enable_optional_syntax(true).parse(&source::portable(expression));
        let tree = tree.map_err(|errors| errors.errors.first().map(|error| error.msg.clone()).unwrap_or_default())?;
        Ok(Self {
            tree,
            domains: expression.split(['"', '\'']).filter(|text| text.contains('.')).map(Into::into).collect(),
        })
    }
}

impl Evaluator {
    pub(crate) fn new() -> Self {
        Self { context: Context::default().with_all(), constants: HashMap::new() }
    }

    pub(crate) fn matches(&mut self, selector: &Selector, offer: &Offer) -> Result<bool, Failure> {
        let device = self.device(offer, &selector.domains);
        let mut scope = self.context.new_inner_scope();
        scope.add_variable_from_value("device", device);
        match Value::resolve(&selector.tree, &scope) {
            Ok(Value::Bool(matches)) => Ok(matches),
            Ok(_) => Err(Failure::NotUnderstood("it is neither true nor false".into())),
            Err(ExecutionError::NoSuchKey(key)) => Err(Failure::MissingKey(key.to_string())),
            Err(error) => Err(Failure::NotUnderstood(error.to_string())),
        }
    }

    fn device(&mut self, offer: &Offer, domains: &BTreeSet<String>) -> Value {
        let device = offer.device;
        let attributes = device.attributes.iter().flatten().map(|(name, value)| {
            let plain =
                value.string.clone().map(Value::from).or(value.int.map(Value::Int)).or(value.bool.map(Value::Bool));
            (name, plain.unwrap_or_else(|| self.constant("semver", value.version.as_deref().unwrap_or_default())))
        });
        let attributes = by_domain(offer.driver, domains, attributes);
        let capacity =
            device.capacity.iter().flatten().map(|(name, amount)| (name, self.constant("quantity", &amount.value.0)));
        let fields = [
            ("driver", offer.driver.to_owned().into()),
            ("allowMultipleAllocations", Value::Bool(device.allow_multiple_allocations == Some(true))),
            ("attributes", attributes),
            ("capacity", by_domain(offer.driver, domains, capacity)),
        ];
        HashMap::from(fields).into()
    }

    fn constant(&mut self, function: &str, text: &str) -> Value {
        let make =
            |call: &String| Parser::new().parse(call).ok().and_then(|tree| Value::resolve(&tree, &self.context).ok());
        self.constants
            .entry(format!("{function}({text:?})"))
            .or_insert_with_key(|call| make(call).unwrap_or(Value::Null))
            .clone()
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
    use crate::{Snapshot, market::Market};

    #[test]
    fn selectors_as_people_write_them_give_the_schedulers_answers() {
        let attributes =
            serde_json::json!({"arch": {"string": "ada"}, "cuda": {"version": "12.4.0"}, "a.b/bus": {"int": 3}});
        let device =
            serde_json::json!({"name": "d", "attributes": attributes, "capacity": {"memory": {"value": "40Gi"}}});
        let spec = serde_json::json!({"driver": "x.y", "pool": {"name": "p", "generation": 1}, "devices": [device]});
        let slices = vec![serde_json::from_value(serde_json::json!({"spec": spec})).unwrap()];
        let snapshot = Snapshot { slices, claims: Ok(Vec::new()), events: Vec::new(), drivers: None };
        let missing = |key: &str| Err(Failure::MissingKey(key.into()));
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
                Evaluator::new().matches(&Selector::new(expression).unwrap(), &Market::new(&snapshot).offers[0]);
            assert_eq!(verdict, expected, "{expression}");
        }
    }
}
