"""Texts for the benchmarks: functions to rewrite, orders to extract and questions to answer."""

import random
from typing import Any

REWRITES = [
    (
        "rename `total` to `amount_due`",
        """def invoice_total(lines, customer, today):
    total = 0
    for line in lines:
        price = line.unit_price * line.quantity
        if line.quantity >= 100:
            price *= 0.9
        elif line.quantity >= 20:
            price *= 0.95
        if line.taxable:
            price += price * customer.tax_rate
        total += price
    if customer.coupon and customer.coupon.expires >= today:
        total -= customer.coupon.value
    shipping = 12
    if customer.country != "NZ":
        shipping = 40
    if any(line.fragile for line in lines):
        shipping += 8
    if customer.member:
        shipping = 0
    total += shipping
    if total < 0:
        log.warning("negative invoice for %s", customer.name)
        return 0
    return round(total, 2)""",
    ),
    (
        "make it give up after 5 attempts and not 3",
        """async function fetchReport(client, id, options) {
  const url = `${client.base}/reports/${id}`;
  let delay = options.delay || 200;
  for (let attempt = 1; attempt <= 3; attempt++) {
    const response = await client.get(url);
    if (response.status === 404) {
      return null;
    }
    if (response.ok) {
      const report = await response.json();
      report.rows = report.rows.filter((row) => !row.hidden);
      report.fetchedAt = Date.now();
      client.cache.set(id, report);
      return report;
    }
    if (response.status < 500) {
      throw new Error(`refused: ${response.status}`);
    }
    console.warn(`attempt ${attempt} failed`);
    await sleep(delay);
    delay *= 2;
  }
  client.cache.delete(id);
  throw new Error("the server is down");
}""",
    ),
    (
        "skip lines that start with a semicolon too",
        """def read_sections(path):
    sections = {}
    current = None
    with open(path, encoding="utf-8") as file:
        for number, raw in enumerate(file, 1):
            line = raw.strip()
            if not line or line.startswith("#"):
                continue
            if line.startswith("[") and line.endswith("]"):
                name = line[1:-1].strip()
                current = sections.setdefault(name, {})
                continue
            if current is None:
                raise ValueError(f"line {number} is in no section")
            key, equals, value = line.partition("=")
            if not equals:
                raise ValueError(f"line {number} has no value")
            key = key.strip().lower()
            value = value.strip()
            if value.isdigit():
                value = int(value)
            elif value in ("yes", "no"):
                value = value == "yes"
            current[key] = value
    return sections""",
    ),
    (
        "return an error when the file is empty",
        """func loadPrices(path string) (map[string]float64, error) {
    file, err := os.Open(path)
    if err != nil {
        return nil, fmt.Errorf("open prices: %w", err)
    }
    defer file.Close()
    rows, err := csv.NewReader(file).ReadAll()
    if err != nil {
        return nil, fmt.Errorf("read prices: %w", err)
    }
    prices := make(map[string]float64)
    for index, row := range rows {
        if len(row) < 2 {
            continue
        }
        price, err := strconv.ParseFloat(row[1], 64)
        if err != nil {
            return nil, fmt.Errorf("row %d: %w", index+1, err)
        }
        name := strings.TrimSpace(row[0])
        prices[name] = price
    }
    log.Printf("loaded %d prices", len(prices))
    return prices, nil
}""",
    ),
    (
        "add a parameter `limit` and use it in place of 10",
        """def busiest_hours(visits, timezone):
    counts = {}
    skipped = 0
    for visit in visits:
        if visit.started is None:
            skipped += 1
            continue
        if visit.agent.lower().startswith("bot"):
            skipped += 1
            continue
        local = visit.started.astimezone(timezone)
        key = (local.weekday(), local.hour)
        counts[key] = counts.get(key, 0) + 1
    if skipped:
        log.info("skipped %d visits", skipped)
    if not counts:
        return []
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    total = sum(counts.values())
    result = []
    for (day, hour), count in ranked[:10]:
        share = round(100 * count / total, 1)
        label = f"{DAYS[day]} {hour:02}:00"
        result.append((label, count, share))
    return result""",
    ),
    (
        "throw IllegalStateException in place of RuntimeException",
        """public Booking reserve(Room room, Guest guest, LocalDate from, int nights) {
    if (nights < 1) {
        throw new IllegalArgumentException("too short");
    }
    LocalDate until = from.plusDays(nights);
    for (Booking other : bookings.forRoom(room)) {
        if (other.isCancelled()) {
            continue;
        }
        if (other.overlaps(from, until)) {
            throw new RuntimeException("the room is taken");
        }
    }
    long cents = room.rate() * nights;
    if (nights >= 7) {
        cents -= cents / 10;
    }
    Booking booking = new Booking(room, guest, from, until);
    booking.setPrice(cents);
    bookings.save(booking);
    if (guest.wantsEmail()) {
        mailer.confirm(booking);
    }
    return booking;
}""",
    ),
]

QUESTIONS = [
    ("How should I plan a week of training for my first 10 km race?", "And if it rains all week?"),
    ("Why do some metals rust while others don't?", "Does salt water change that?"),
    ("What should I weigh when choosing between renting and buying?", "What if I move often?"),
    ("How does a vaccine teach the immune system?", "Why do some need a booster?"),
    ("How would you teach a child to ride a bicycle?", "What if the child is afraid?"),
]

_ORDER_FIELDS = {
    "customer_name": {"type": "string"},
    "email": {"type": "string"},
    "city": {"type": "string"},
    "product": {"type": "string"},
    "quantity": {"type": "integer"},
    "total_price": {"type": "number"},
    "delivery": {"enum": ["standard", "express", "pickup"]},
    "gift_wrapped": {"type": "boolean"},
}
ORDER: dict[str, Any] = {
    "type": "object",
    "properties": _ORDER_FIELDS,
    "required": list(_ORDER_FIELDS),
    "additionalProperties": False,
}
ORDER_FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
_ORDERS = [
    "Hello, this is {name} from {city}. I'd like {count} {product}, by {delivery} delivery, and "
    "{wrap}. The site said ${price} in all. Please confirm to {email}.",
    "{name} ({email}) rang about {product}: wants {count}, for ${price} together. Lives in {city} "
    "and chose {delivery}. Also said {wrap}.",
    "New order for {city}: {count} x {product}, total ${price}, {delivery}. Note: {wrap}. The "
    "buyer is {name}, who can be reached at {email}.",
]


def order(number: int) -> str:
    rng = random.Random(number)
    first = rng.choice(["Ana", "Tomas", "Mei", "Kofi", "Ingrid", "Ravi"])
    last = rng.choice(["Silva", "Novak", "Tanaka", "Mensah", "Berg", "Patel"])
    return _ORDERS[number % len(_ORDERS)].format(
        name=f"{first} {last}",
        email=f"{first}.{last}@example.org".lower(),
        city=rng.choice(["Porto", "Leeds", "Osaka", "Accra", "San Diego", "Bergen"]),
        product=rng.choice(["oak bookshelves", "wool blankets", "cast iron pans", "desk lamps"]),
        count=rng.randint(2, 30),
        price=f"{rng.uniform(40, 900):.2f}",
        delivery=rng.choice(["standard", "express"]),
        wrap=rng.choice(["gift wrap, please", "no need to wrap them"]),
    )
