//! A Kubernetes API server for tests, in memory, behind a real `kube::Client`.
//!
//! It keeps objects of any kind by their paths, so it does not care in what order requests come.
//! It knows get, list by labels, create, replace, apply, merge patch, delete and the status
//! subresource, with UIDs, resource versions and generations. It runs no controllers and serves no
//! watches: a test plays the kubelet's part with [`FakeApi::edit`].

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    Json, Router,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, Uri, header::CONTENT_TYPE},
};
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};

/// Clones share the objects. A path is given as `PLURAL/NAME`. There is one namespace.
#[derive(Clone, Default)]
pub struct FakeApi(Arc<Mutex<State>>, Arc<AtomicBool>);

pub const NAMESPACE: &str = "shop";

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Value>,
    version: u64,
    /// Each write that was asked for, as `METHOD PATH`.
    writes: Vec<String>,
    /// Writes whose paths start with this get that answer.
    failing: Option<(String, StatusCode)>,
    /// A read of this path fails.
    unreadable: Option<String>,
}

impl FakeApi {
    pub fn client(&self) -> Client {
        let api = self.clone();
        let answer = async move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
            if api.1.load(Ordering::Relaxed) {
                std::future::pending::<()>().await;
            }
            let kind = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
            let is_merge = kind.is_some_and(|it| it.ends_with("merge-patch+json"));
            let body = serde_json::from_slice(&body).unwrap_or_default();
            api.0.lock().answer(&method, &uri, is_merge, body).map(Json).map_err(|code| {
                let message = code.to_string();
                (
                    code,
                    Json(json!({"status": "Failure", "code": code.as_u16(), "message": message})),
                )
            })
        };
        Client::new(Router::new().fallback(answer), NAMESPACE)
    }

    /// This, and another way to the same objects that can fall silent by itself.
    pub fn with_second_way_in(self) -> (Self, Self) {
        (self.clone(), Self(self.0, Arc::default()))
    }

    pub fn fall_silent(&self) {
        self.1.store(true, Ordering::Relaxed);
    }

    pub fn remove(&self, path: &str) {
        self.0.lock().objects.remove(path);
    }

    /// `Null` if there is no such object.
    pub fn get(&self, path: &str) -> Value {
        self.0.lock().objects.get(path).cloned().unwrap_or_default()
    }

    pub fn paths(&self) -> Vec<String> {
        self.0.lock().objects.keys().cloned().collect()
    }

    /// Changes or creates an object, as somebody other than the operator.
    pub fn edit(&self, path: &str, change: impl FnOnce(&mut Value)) {
        let mut object = self.get(path);
        change(&mut object);
        self.0.lock().store(path, object);
    }

    /// The writes that were asked for since the last call.
    pub fn take_writes(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().writes)
    }

    /// Until [`Self::heal`], each write to a path that starts with `prefix` fails.
    pub fn fail_writes(&self, prefix: &str, code: StatusCode) {
        self.0.lock().failing = Some((prefix.into(), code));
    }

    /// Until [`Self::heal`], this object cannot be read.
    pub fn fail_reads(&self, path: &str) {
        self.0.lock().unreadable = Some(path.into());
    }

    pub fn heal(&self) {
        let mut state = self.0.lock();
        (state.failing, state.unreadable) = (None, None);
    }
}

impl State {
    fn answer(
        &mut self,
        method: &Method,
        uri: &Uri,
        is_merge: bool,
        mut body: Value,
    ) -> Result<Value, StatusCode> {
        let starts = [&format!("/namespaces/{NAMESPACE}/"), "/v1/", "/v1alpha1/"];
        let (_, path) = starts.iter().find_map(|it| uri.path().split_once(it)).unwrap();
        if method == Method::GET {
            return match path.contains('/') {
                true if self.unreadable.as_deref() == Some(path) => {
                    Err(StatusCode::INTERNAL_SERVER_ERROR)
                }
                true => self.objects.get(path).cloned().ok_or(StatusCode::NOT_FOUND),
                false => Ok(self.list(path, uri.query().unwrap_or_default())),
            };
        }
        let path = match *method {
            Method::POST => format!("{path}/{}", body["metadata"]["name"].as_str().unwrap()),
            _ => path.to_owned(),
        };
        self.writes.push(format!("{method} {path}"));
        if let Some((_, code)) = self.failing.as_ref().filter(|it| path.starts_with(&it.0)) {
            return Err(*code);
        }
        let (path, is_status) =
            path.strip_suffix("/status").map_or((&*path, false), |it| (it, true));
        let Some(mut old) = self.objects.get(path).cloned() else {
            let creates = method == Method::POST || method == Method::PATCH && !is_merge;
            return if creates { Ok(self.store(path, body)) } else { Err(StatusCode::NOT_FOUND) };
        };
        let differs =
            |given: &Value, key| !given[key].is_null() && given[key] != old["metadata"][key];
        if method == Method::POST
            || differs(&body["metadata"], "resourceVersion")
            || differs(&body["preconditions"], "uid")
        {
            return Err(StatusCode::CONFLICT);
        }
        if method == Method::DELETE {
            self.objects.remove(path);
            return Ok(old);
        }
        if is_status {
            old["status"] = body["status"].take();
        } else if is_merge {
            json_patch::merge(&mut old, &body);
        } else {
            // An apply is taken to own every field but the status.
            body["status"] = old["status"].take();
            old = body;
        }
        Ok(self.store(path, old))
    }

    fn list(&self, plural: &str, query: &str) -> Value {
        let selector = form_urlencoded::parse(query.as_bytes()).find(|it| it.0 == "labelSelector");
        let selector = selector.map(|it| it.1).unwrap_or_default();
        let is_selected = |(path, object): &(&String, &Value)| {
            let has = |term: &str| {
                let (key, value) = term.split_once('=').unwrap();
                object["metadata"]["labels"][key] == value
            };
            path.starts_with(&format!("{plural}/")) && selector.split_terminator(',').all(has)
        };
        let items: Vec<_> = self.objects.iter().filter(is_selected).map(|it| it.1).collect();
        json!({"metadata": {"resourceVersion": self.version.to_string()}, "items": items})
    }

    /// Fills in the metadata that the server owns.
    fn store(&mut self, path: &str, mut object: Value) -> Value {
        self.version += 1;
        let old = self.objects.get(path).cloned().unwrap_or_default();
        if object.get("spec").is_some() {
            let generation = old["metadata"]["generation"].as_u64().unwrap_or(0);
            object["metadata"]["generation"] =
                (generation + u64::from(old["spec"] != object["spec"])).into();
        }
        let uid =
            old["metadata"]["uid"].as_str().map_or(format!("uid-{}", self.version), String::from);
        let (name, version) = (path.split_once('/').unwrap().1, self.version.to_string());
        let owned =
            json!({"name": name, "namespace": NAMESPACE, "uid": uid, "resourceVersion": version});
        json_patch::merge(&mut object["metadata"], &owned);
        self.objects.insert(path.into(), object.clone());
        object
    }
}
