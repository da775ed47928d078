//! Three-valued evaluation: `None` is SQL's NULL, and its unknown.

use super::{Comparison, Expr};
use crate::{
    limits::DEFAULT_PRIORITY,
    v1::{Properties, header_value},
};

#[derive(Clone, Copy)]
enum Value<'a> {
    Flag(bool),
    Integer(i64),
    Number(f64),
    Text(&'a str),
}

impl Value<'_> {
    fn number(self) -> Option<f64> {
        match self {
            Self::Integer(integer) => Some(integer as f64),
            Self::Number(number) => Some(number),
            Self::Flag(_) | Self::Text(_) => None,
        }
    }
}

pub(super) fn truth(expr: &Expr, message: &Properties) -> Option<bool> {
    match value(expr, message)? {
        Value::Flag(flag) => Some(flag),
        _ => None,
    }
}

fn value<'a>(expr: &'a Expr, message: &'a Properties) -> Option<Value<'a>> {
    let of = |expr| value(expr, message);
    let flag = match expr {
        Expr::Integer(integer) => return Some(Value::Integer(*integer)),
        Expr::Number(number) => return Some(Value::Number(*number)),
        Expr::Text(text) => return Some(Value::Text(text)),
        Expr::Header(name) => return header(name, message),
        Expr::Arithmetic(first, rest) => {
            return rest
                .iter()
                .try_fold(of(first)?, |left, (sign, right)| arithmetic(left, *sign, of(right)?));
        }
        Expr::Flag(flag) => *flag,
        Expr::Not(inner) => !truth(inner, message)?,
        Expr::All(parts) => decide(parts.iter().map(|part| truth(part, message)), false)?,
        Expr::Any(parts) => decide(parts.iter().map(|part| truth(part, message)), true)?,
        Expr::Compare(sides, how) => compare(of(&sides[0])?, *how, of(&sides[1])?),
        Expr::Between(parts) => {
            let tested = of(&parts[0])?;
            let bounds =
                [(Comparison::GreaterOrEqual, &parts[1]), (Comparison::LessOrEqual, &parts[2])];
            decide(bounds.map(|(how, bound)| Some(compare(tested, how, of(bound)?))), false)?
        }
        Expr::In(tested, list) => {
            let tested = of(tested)?;
            decide(
                list.iter().map(|item| Some(compare(tested, Comparison::Equal, of(item)?))),
                true,
            )?
        }
        Expr::Like(tested, like) => matches!(of(tested)?, Value::Text(text) if like.matches(text)),
        Expr::IsNull(tested) => of(tested).is_none(),
    };
    Some(Value::Flag(flag))
}

/// OR when `decisive` is true, and AND when it is false.
fn decide(parts: impl IntoIterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let mut result = Some(!decisive);
    for part in parts {
        match part {
            Some(flag) if flag == decisive => return part,
            Some(_) => {}
            None => result = None,
        }
    }
    result
}

fn header<'a>(name: &str, message: &'a Properties) -> Option<Value<'a>> {
    if let Some(header) = message.headers.get(name) {
        return Some(match header.value.as_ref()? {
            header_value::Value::Text(text) => Value::Text(text),
            header_value::Value::Integer(integer) => Value::Integer(*integer),
            header_value::Value::Number(number) => Value::Number(*number),
            header_value::Value::Flag(flag) => Value::Flag(*flag),
        });
    }
    let options = message.options.as_ref();
    let text = match name {
        "JMSPriority" => {
            let priority = options.and_then(|options| options.priority);
            return Some(Value::Integer(priority.unwrap_or(DEFAULT_PRIORITY).into()));
        }
        "JMSCorrelationID" => &options?.correlation_id,
        "JMSXGroupID" => &options?.key,
        _ => return None,
    };
    (!text.is_empty()).then_some(Value::Text(text))
}

/// Unknown on overflow, and on dividing an integer by zero.
fn arithmetic<'a>(left: Value, sign: char, right: Value) -> Option<Value<'a>> {
    if let (Value::Integer(left), Value::Integer(right)) = (left, right) {
        return Some(Value::Integer(match sign {
            '+' => left.checked_add(right)?,
            '-' => left.checked_sub(right)?,
            '*' => left.checked_mul(right)?,
            _ => left.checked_div(right)?,
        }));
    }
    let (left, right) = (left.number()?, right.number()?);
    Some(Value::Number(match sign {
        '+' => left + right,
        '-' => left - right,
        '*' => left * right,
        _ => left / right,
    }))
}

/// As in JMS, values of unlike types compare as false, and only numbers have an order.
fn compare(left: Value, how: Comparison, right: Value) -> bool {
    let equality = matches!(how, Comparison::Equal | Comparison::NotEqual);
    let order = match (left, right) {
        (Value::Integer(left), Value::Integer(right)) => Some(left.cmp(&right)),
        (Value::Text(left), Value::Text(right)) if equality => Some(left.cmp(right)),
        (Value::Flag(left), Value::Flag(right)) if equality => Some(left.cmp(&right)),
        _ => left.number().zip(right.number()).and_then(|(left, right)| left.partial_cmp(&right)),
    };
    order.is_some_and(|order| match how {
        Comparison::Equal => order.is_eq(),
        Comparison::NotEqual => order.is_ne(),
        Comparison::Less => order.is_lt(),
        Comparison::LessOrEqual => order.is_le(),
        Comparison::Greater => order.is_gt(),
        Comparison::GreaterOrEqual => order.is_ge(),
    })
}
