//! Gets and lists objects that tenants can write.
//!
//! A few fields hold JSON that the API server passes on as it was given. It may nest too deeply for `serde_json`, or
//! have half a surrogate pair or bytes that are not UTF-8. With kube's own `get` and `list`, one such field would cost
//! the whole object, and every list that has it. Here it costs only that field.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::OpaqueDeviceConfiguration;
use kube::{
    Api, Resource,
    api::{GetParams, ListParams, ObjectList},
    core::Request,
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, value::RawValue};

use crate::request::{RequestError, bounded_request};

/// The most objects that one request asks for.
pub(crate) const PAGE_SIZE: u32 = 500;
/// The fields of claims, templates and classes that hold any JSON: `opaque.parameters` and `status.devices[].data`.
const FREE_FORM: [&str; 2] = ["parameters", "data"];
/// Deeper than any field that has a schema. It bounds the stack, whatever the server sends.
const MAX_DEPTH: usize = 32;

/// `None` if there is no such object.
pub async fn get_object<K>(api: &Api<K>, name: &str) -> kube::Result<Option<K>>
where
    K: Resource + Clone + DeserializeOwned,
{
    let request = Request::new(api.resource_url()).get(name, &GetParams::default());
    let request = request.map_err(kube::Error::BuildRequest)?;
    let reply = api.clone().into_client().request_text(request).await;
    match reply {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        reply => decode(reply).map(Some),
    }
}

/// One page, if `which` has a limit.
pub async fn list_objects<K>(api: &Api<K>, which: &ListParams) -> kube::Result<ObjectList<K>>
where
    K: Resource + Clone + DeserializeOwned,
{
    let request = Request::new(api.resource_url()).list(which).map_err(kube::Error::BuildRequest)?;
    decode(api.clone().into_client().request_text(request).await)
}

/// Every page, each with its own time limit.
pub async fn list_all<K>(api: Api<K>, which: ListParams) -> Result<Vec<K>, RequestError>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned,
{
    let action = format!("list {}", K::plural(&()));
    let mut next_page = which.limit(PAGE_SIZE);
    let mut all = Vec::new();
    loop {
        let page = bounded_request(&action, list_objects(&api, &next_page)).await?;
        all.extend(page.items);
        next_page.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if next_page.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// The parameters in an object from [`get_object`] or [`list_objects`], or why they could not be read.
pub fn parameters_of(opaque: &OpaqueDeviceConfiguration) -> Result<&Value, &str> {
    // The API server accepts only an object as parameters, so a string is always one that `salvage` has put there.
    match &opaque.parameters.0 {
        Value::String(cause) => Err(cause),
        parameters => Ok(parameters),
    }
}

/// An ordinary reply is parsed once. Only one that fails is taken apart.
fn decode<T: DeserializeOwned>(reply: kube::Result<String>) -> kube::Result<T> {
    let text = match reply {
        // Go reads such bytes in the same way.
        Err(kube::Error::FromUtf8(error)) => String::from_utf8_lossy(error.as_bytes()).into_owned(),
        reply => reply?,
    };
    serde_json::from_str(&text)
        .or_else(|_| salvage(&text, 0).and_then(serde_json::from_value))
        .map_err(kube::Error::SerdeError)
}

/// Leaves out `managedFields`, which gpudra never reads, and replaces each unreadable free-form field by the cause.
///
/// A `RawValue` is only scanned for its end, without recursion and without decoding its strings or numbers.
fn salvage(json: &str, depth: usize) -> serde_json::Result<Value> {
    match json.trim_start().chars().next() {
        Some('{') if depth < MAX_DEPTH => {
            let mut object = Map::new();
            for (key, field) in serde_json::from_str::<BTreeMap<String, &RawValue>>(json)? {
                let field = field.get();
                // A label may have the same name, and its value is a string.
                if key == "managedFields" && field.starts_with('[') {
                    continue;
                }
                let value = if FREE_FORM.contains(&key.as_str()) {
                    serde_json::from_str(field).unwrap_or_else(|error| Value::String(error.to_string()))
                } else {
                    salvage(field, depth + 1)?
                };
                object.insert(key, value);
            }
            Ok(Value::Object(object))
        }
        Some('[') if depth < MAX_DEPTH => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            items.into_iter().map(|item| salvage(item.get(), depth + 1)).collect()
        }
        _ => serde_json::from_str(json),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::ResourceClaim;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_unreadable_field_costs_nothing_but_itself() {
        let config = |parameters| json!({"opaque": {"driver": "d", "parameters": parameters}});
        let claim = json!({
            "metadata": {"name": "c", "labels": {"managedFields": "x"}, "managedFields": [{"fieldsV1": "RAW"}]},
            "spec": {"devices": {"config": [config(json!("RAW")), config(json!({"good": 1}))]}},
            "status": {"devices": [{"device": "a", "driver": "d", "pool": "p", "data": "RAW"}]},
        });
        let list = json!({"metadata": {"continue": "next"}, "items": [claim]}).to_string();
        let deep = format!("{{\"a\":{}{}}}", "[".repeat(5000), "]".repeat(5000));
        for raw in [&deep, r#"{"a":"\ud800"}"#, r#"{"\udc00":1}"#, r#"{"a":1e999}"#] {
            let list: ObjectList<ResourceClaim> = decode(Ok(list.replace("\"RAW\"", raw))).unwrap();
            assert_eq!(list.metadata.continue_.as_deref(), Some("next"));
            let claim = &list.items[0];
            assert_eq!(claim.metadata.labels.as_ref().unwrap()["managedFields"], "x");
            let config = claim.spec.devices.as_ref().unwrap().config.as_ref().unwrap();
            let parameters = |index: usize| parameters_of(config[index].opaque.as_ref().unwrap());
            assert!(parameters(0).is_err(), "{raw}");
            assert_eq!(parameters(1), Ok(&json!({"good": 1})));
        }
    }

    #[test]
    fn a_reply_that_is_no_object_of_that_kind_is_still_an_error() {
        for reply in ["<html>", "{\"metadata\":", "{\"metadata\":7}", &("[".repeat(50_000) + &"]".repeat(50_000))] {
            assert!(decode::<ResourceClaim>(Ok(reply.into())).is_err());
        }
    }
}
