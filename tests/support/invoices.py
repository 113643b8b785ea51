"""Invoices made from a seed, so that every right answer and the line that gives it are known."""

import random
from dataclasses import dataclass

QUESTION = "Read the invoice, and fill in its facts."
SCHEMA = {
    "type": "object",
    "properties": {
        "supplier": {"type": "string", "maxLength": 40},
        "invoice_number": {"type": "string", "maxLength": 20},
        "total": {"type": "number"},
        "payment_days": {"type": ["integer", "null"]},
        "contact_person": {"type": ["string", "null"], "maxLength": 40},
    },
    "required": ["supplier", "invoice_number", "total", "payment_days", "contact_person"],
    "additionalProperties": False,
}
_PLACES = ["Harbour", "Northern", "Alder", "Kestrel", "Granite", "Meadow", "Tidal", "Copper", "Summit"]
_TRADES = ["Ropes", "Timber", "Freight", "Glass", "Paints", "Marine", "Tools", "Paper"]
_NAMES = ["Ida", "Tom", "Mara", "Jon", "Lena", "Omar"], ["Berg", "Lund", "Okafor", "Silva", "Novak"]
_GOODS = ["mooring lines", "oak planks", "primer", "shackles", "canvas", "fenders"]


@dataclass(frozen=True)
class Invoice:
    text: str
    values: dict  # None where the invoice does not say
    lines: dict  # the one that gives each value


def invoice(seed):
    chance = random.Random(seed)
    supplier, customer = (f"{place} {chance.choice(_TRADES)} Ltd" for place in chance.sample(_PLACES, 2))
    number = f"{chance.choice(['INV-', 'R', 'A/'])}{chance.randrange(1000, 99999)}"
    prices = {goods: chance.randrange(2000, 90000) for goods in chance.sample(_GOODS, chance.randint(1, 3))}
    net = sum(prices.values())
    total, days = (net + net // 5) / 100, chance.choice([7, 14, 21, 30, 45, 60])
    person = " ".join(map(chance.choice, _NAMES))
    values = dict(zip(SCHEMA["required"], [supplier, number, total, days, person], strict=True))
    wordings = [
        ["Supplier: {}", "Issued by {}", "{} thanks you for your order."],
        ["Invoice number: {}", "Invoice {}", "Our reference is {}."],
        ["Total: {:,.2f} EUR", "Amount due: {:.2f}", "With tax, you owe us {:,.2f} euros."],
        ["Payment is due within {} days.", "Terms: {} days net"],
        ["Contact: {}", "Please ask {} if anything is unclear."],
    ]
    lines = {
        name: chance.choice(forms).format(values[name]) for name, forms in zip(values, wordings, strict=True)
    }
    for name in ("payment_days", "contact_person"):
        if chance.random() < 0.4:
            values[name], lines[name] = None, ""
    head = [
        lines["supplier"],
        lines["invoice_number"],
        f"Customer: {customer}",
        f"Order {chance.randrange(100, 999)}",
    ]
    chance.shuffle(head)
    bill = [f"{goods.capitalize()}: {cents / 100:.2f}" for goods, cents in prices.items()]
    bill += [f"Subtotal: {net / 100:,.2f}", f"Tax: {net // 5 / 100:.2f}", lines["total"]]
    text = "\n".join(filter(None, [*head, *bill, lines["payment_days"], lines["contact_person"]]))
    return Invoice(text, values, lines)
